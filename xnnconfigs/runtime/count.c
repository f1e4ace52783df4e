/* A qemu plugin. Each time that the guest writes to a file, as the runner does after a call, it adds
   the number of guest instructions so far to the file that its argument "counts=" names.
   Debian ships no qemu-plugin.h, so the four functions that it needs are declared here. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void (*)(unsigned, void *), int, void *);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void (*)(uint64_t, unsigned, int64_t, uint64_t));
size_t qemu_plugin_tb_n_insns(const void *block);

enum { WRITE = 64, WRITEV = 66, STDERR = 2 };

int qemu_plugin_version = API_VERSION;
static uint64_t total;
static FILE *counts;

static void executed(unsigned cpu, void *size) { total += (uintptr_t)size; }

static void translated(uint64_t id, void *block) {
  qemu_plugin_register_vcpu_tb_exec_cb(block, executed, 0, (void *)qemu_plugin_tb_n_insns(block));
}

static void called(uint64_t id, unsigned cpu, int64_t number, uint64_t descriptor) {
  if ((number != WRITE && number != WRITEV) || descriptor <= STDERR) return;
  fprintf(counts, "%llu\n", (unsigned long long)total);
  fflush(counts);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
  counts = fopen(strchr(argv[0], '=') + 1, "w");
  qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
  qemu_plugin_register_vcpu_syscall_cb(id, called);
  return !counts;
}
