// The Python face of the core. `_core.pyi` documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <string>

#include "isa/dispatch.h"
#include "runtime/program.h"
#include "runtime/support.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace forecheck {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<nb::numpy, float, nb::ndim<2>>;

// Releases the GIL. Python ends a daemon thread that asks for it back during shutdown, by an
// unwinding that would abort the process here. Such a thread waits for the exit instead.
class WithoutGil {
 public:
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

std::vector<std::string> kernel_paths() {
  std::vector<std::string> names;
  for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
  return names;
}

const Kernels& find_kernels(const std::string& path) {
  for (const Kernels* kernels : supported_kernels())
    if (path == kernels->name) return *kernels;
  throw std::invalid_argument("this CPU has no such kernel path");
}

Format find_format(const std::string& name) {
  const char* const names[kFormatCount] = {"q8_0", "q4_0", "bf16", "f16", "f32"};
  const auto found = std::find(std::begin(names), std::end(names), name);
  require(found != std::end(names), "no such weights format");
  return Format(found - names);
}

bool fill(Matrix& matrix, int first_row, const Bytes& rows, const std::string& source) {
  const Format format = find_format(source);
  require(format == Format::bf16 || format == Format::f16 || format == Format::f32,
          "the source must be bf16, f16 or f32");
  require(rows.shape(1) == size_t(matrix.columns()) * (format == Format::f32 ? 4 : 2),
          "a source row has the wrong length");
  require(rows.shape(0) <= size_t(matrix.rows()), "the rows do not fit the matrix");
  const WithoutGil released;
  return matrix.fill(first_row, int(rows.shape(0)), reinterpret_cast<const std::byte*>(rows.data()), format);
}

Output run(Program& program, const std::vector<Program::Request>& batch) {
  const size_t wanted = std::count_if(batch.begin(), batch.end(), [](const auto& row) { return std::get<3>(row); });
  float* out = new float[wanted * program.output_stride() + 1];
  const nb::capsule owner(out, [](void* data) noexcept { delete[] static_cast<float*>(data); });
  {
    const WithoutGil released;
    program.run(batch, out);
  }
  return Output(out, {wanted, size_t(program.output_width())}, owner, {int64_t(program.output_stride()), 1});
}

}  // namespace

NB_MODULE(_core, module) {
  // An engine may well be alive when the interpreter exits.
  nb::set_leak_warnings(false);

  module.def("kernel_paths", &kernel_paths);
  module.def("packed_bytes", [](const std::string& path, const std::string& format, int rows, int columns) {
    return Matrix::packed_bytes(find_kernels(path), find_format(format), rows, columns);
  });

  nb::class_<ThreadPool>(module, "ThreadPool").def(nb::init<int>());

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", [](Matrix* self, const std::string& path, const std::string& format, int rows,
                          int columns) { new (self) Matrix(find_kernels(path), find_format(format), rows, columns); })
      .def("fill", &fill, "first_row"_a, "rows"_a.noconvert(), "source"_a);

  nb::class_<Graph>(module, "Graph")
      .def("__init__", [](Graph* self, const std::string& path) { new (self) Graph(find_kernels(path)); })
      .def("embed", &Graph::embed)
      .def("linear", &Graph::linear)
      .def("columns", &Graph::columns)
      .def("add", &Graph::add)
      .def("rms_norm", &Graph::rms_norm)
      .def("silu_gate", &Graph::silu_gate)
      .def("angles", &Graph::angles)
      .def("rotate", &Graph::rotate)
      .def("attend", &Graph::attend)
      .def("wanted_rows", &Graph::wanted_rows);

  nb::class_<Program>(module, "Program")
      .def(nb::init<const Graph&, int, std::shared_ptr<ThreadPool>>())
      .def("run", &run)
      .def("keep", &Program::keep, nb::call_guard<WithoutGil>());
}

}  // namespace forecheck
