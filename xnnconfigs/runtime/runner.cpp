// Loads a .pte as a phone does, makes a sequence of calls, and writes their results.
//
//   runner MODEL CALLS RESULTS
//
// Every number in the two files is an int64.
//   text:   length, bytes
//   tensor: scalar type, rank, sizes, dim order, its memory as a text
//   value:  a Kind, then a tensor, a number, a double, a text or nothing
//   call:   method name as a text, count, values
//   result: error code, count, values

#include <cstdint>
#include <deque>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor_ptr.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/runtime.h>

// The wheel exports these, but has no header for them.
namespace executorch::extension::threadpool {
struct ThreadPool {
  bool _unsafe_reset_threadpool(uint32_t threads);
};
ThreadPool* get_threadpool();
}  // namespace executorch::extension::threadpool

using namespace executorch::extension;
using namespace executorch::runtime;
using executorch::aten::ScalarType;
using executorch::aten::Tensor;

namespace {

enum Kind { kNone, kTensor, kInt, kDouble, kBool, kText };

template <typename T = int64_t>
T read_number(std::istream& in) {
  T number = 0;
  in.read(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

template <typename T>
std::vector<T> read_numbers(std::istream& in, size_t count) {
  std::vector<T> numbers(count);
  for (T& number : numbers) number = static_cast<T>(read_number(in));
  return numbers;
}

std::string read_text(std::istream& in) {
  std::string text(read_number(in), '\0');
  in.read(text.data(), text.size());
  return text;
}

// Owns what the values of one call point at.
class Inputs {
 public:
  EValue read(std::istream& in) {
    switch (read_number(in)) {
      case kTensor: return *tensors_.emplace_back(read_tensor(in));
      case kInt: return read_number(in);
      case kDouble: return read_number<double>(in);
      case kBool: return read_number(in) != 0;
      case kText: {
        const std::string& text = texts_.emplace_back(read_text(in));
        return &views_.emplace_back(text.data(), text.size());
      }
      default: return {};
    }
  }

 private:
  static TensorPtr read_tensor(std::istream& in) {
    auto type = static_cast<ScalarType>(read_number(in));
    auto sizes = read_numbers<int32_t>(in, read_number(in));
    auto order = read_numbers<uint8_t>(in, sizes.size());
    auto memory = read_text(in);
    return make_tensor_ptr(sizes, std::vector<uint8_t>(memory.begin(), memory.end()), order, {}, type);
  }

  std::deque<TensorPtr> tensors_;
  std::deque<std::string> texts_;
  std::deque<executorch::aten::ArrayRef<char>> views_;
};

void write_number(std::ostream& out, int64_t number) {
  out.write(reinterpret_cast<const char*>(&number), sizeof number);
}

void write_tensor(std::ostream& out, const Tensor& tensor) {
  write_number(out, static_cast<int64_t>(tensor.scalar_type()));
  write_number(out, tensor.dim());
  for (auto size : tensor.sizes()) write_number(out, size);
  for (auto axis : tensor.dim_order()) write_number(out, axis);
  write_number(out, tensor.nbytes());
  out.write(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
}

void write_value(std::ostream& out, const EValue& value) {
  if (value.isTensor()) {
    write_number(out, kTensor);
    write_tensor(out, value.toTensor());
  } else if (value.isDouble()) {
    double number = value.toDouble();
    write_number(out, kDouble);
    out.write(reinterpret_cast<const char*>(&number), sizeof number);
  } else if (value.isInt() || value.isBool()) {
    write_number(out, value.isInt() ? kInt : kBool);
    write_number(out, value.isInt() ? value.toInt() : value.toBool());
  } else {
    write_number(out, kNone);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4 && argc != 5) return 2;
  runtime_init();
  threadpool::get_threadpool()->_unsafe_reset_threadpool(1);
  BackendOptions<1> options;
  if (options.set_option("weight_cache_enabled", true) != Error::Ok) return 3;
  if (set_option("XnnpackBackend", options.view()) != Error::Ok) return 3;

  Module module(argv[1], std::vector<std::string>(argv + 4, argv + argc), Module::LoadMode::File);
  std::ifstream in(argv[2], std::ios::binary);
  std::ofstream out(argv[3], std::ios::binary);
  while (in.peek() != EOF) {
    auto method = read_text(in);
    Inputs owner;
    std::vector<EValue> inputs(read_number(in));
    for (EValue& input : inputs) input = owner.read(in);

    auto outputs = module.execute(method, inputs);
    std::ostringstream result;  // A crash must not leave half a result.
    write_number(result, static_cast<int64_t>(outputs.error()));
    write_number(result, outputs.ok() ? outputs->size() : 0);
    if (outputs.ok()) {
      for (const EValue& output : *outputs) write_value(result, output);
    } else {
      module.unload_method(method);  // It may have stopped halfway.
    }
    out << result.str() << std::flush;
  }
}
