/* A qemu plugin that writes the number of guest instructions to the file named in COUNT_FILE.
   Debian ships no qemu-plugin.h, so the four functions that it needs are declared here. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void (*)(unsigned, void *), int, void *);
void qemu_plugin_register_atexit_cb(uint64_t id, void (*)(uint64_t, void *), void *);
size_t qemu_plugin_tb_n_insns(const void *block);

int qemu_plugin_version = API_VERSION;
static uint64_t total;

static void executed(unsigned cpu, void *size) { total += (uintptr_t)size; }

static void translated(uint64_t id, void *block) {
  qemu_plugin_register_vcpu_tb_exec_cb(block, executed, 0, (void *)qemu_plugin_tb_n_insns(block));
}

static void ended(uint64_t id, void *unused) {
  FILE *file = fopen(getenv("COUNT_FILE"), "w");
  fprintf(file, "%llu\n", (unsigned long long)total);
  fclose(file);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
  qemu_plugin_register_atexit_cb(id, ended, NULL);
  return 0;
}
