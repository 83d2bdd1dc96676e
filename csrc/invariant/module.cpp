// The extension that rowseed._invariant calls. It is built once for each instruction set.
//
// A decoding step makes hundreds of small calls, so tensors are read, checked and allocated here and not in Python.
// That goes through their Python attributes, so the extension does not link against torch.
#include <nanobind/nanobind.h>

#include <string>

#include "attention.h"
#include "linear.h"

namespace nb = nanobind;
using namespace rowseed;
using namespace rowseed::invariant;

namespace {

// A lookup finds an interned string by its address.
#define ROWSEED_NAME(name)                                                                                             \
  [] {                                                                                                                 \
    static const nb::handle interned = PyUnicode_InternFromString(name);                                               \
    return interned;                                                                                                   \
  }()

// What is used of torch. It is never released.
struct {
  nb::handle tensor, parameter, empty, threads, options, boolean, dtypes[3];
} torch;

[[gnu::noinline]] void expect(bool holds, const char *otherwise) {
  if (!holds)
    throw nb::value_error((std::string("rowseed's batch-invariant kernels take ") + otherwise).c_str());
}

Tensor read(nb::handle source, bool is_mask = false) {
  Tensor tensor;
  expect(source.type().is(torch.tensor) || source.type().is(torch.parameter),
         "plain tensors, and no subclass such as a sharded or quantised one");
  expect(nb::cast<bool>(source.attr(ROWSEED_NAME("is_cpu"))), "tensors on the CPU");
  const nb::object dtype = source.attr(ROWSEED_NAME("dtype"));
  tensor.dtype =
      Dtype(std::find_if(torch.dtypes, torch.dtypes + 3, [&](auto it) { return it.is(dtype); }) - torch.dtypes);
  if (is_mask)
    expect(dtype.is(torch.boolean), "a boolean mask");
  else
    expect(tensor.dtype <= kFloat16, "float32, bfloat16 or float16");
  const auto sizes = nb::cast<nb::tuple>(source.attr(ROWSEED_NAME("shape")));
  const auto strides = nb::cast<nb::tuple>(source.attr(ROWSEED_NAME("stride"))());
  expect(sizes.size() <= 4, "tensors of at most four dimensions");
  for (size_t from = 0, to = 4 - sizes.size(); to < 4; ++from, ++to) {
    tensor.size[to] = nb::cast<int64_t>(sizes[from]);
    tensor.stride[to] = nb::cast<int64_t>(strides[from]) * (is_mask ? 1 : bytes_of(tensor.dtype));
  }
  tensor.data = reinterpret_cast<char *>(nb::cast<uintptr_t>(source.attr(ROWSEED_NAME("data_ptr"))()));
  expect(tensor.data || !(tensor.rows() && tensor.columns()), "tensors whose storage has not been freed");
  return tensor;
}

// None, or one value for each of `count` columns.
Tensor read_vector(nb::handle source, int64_t count) {
  if (source.is_none())
    return {};
  const Tensor tensor = read(source);
  expect(tensor.rows() == 1 && tensor.columns() == count, "a weight or bias for each feature");
  return tensor;
}

// The shape of `like`, with another last axis.
nb::tuple with_columns(nb::handle like, int64_t columns) {
  const nb::object sizes = like.attr(ROWSEED_NAME("shape"));
  nb::list shape{nb::handle(sizes)};
  expect(shape.size() > 0, "tensors of at least one dimension");
  shape[shape.size() - 1] = nb::int_(columns);
  return nb::tuple(shape);
}

// Has kernel(threads, data) fill a new float32 tensor without the GIL, and rounds that to `dtype`.
nb::object run(nb::handle shape, Dtype dtype, const std::function<void(int, float *)> &kernel) {
  const nb::object out = nb::steal(PyObject_Call(torch.empty.ptr(), shape.ptr(), torch.options.ptr()));
  if (!out.is_valid())
    throw nb::python_error();
  expect(out.type().is(torch.tensor), "real tensors, and cannot be traced");
  float *data = reinterpret_cast<float *>(nb::cast<uintptr_t>(out.attr(ROWSEED_NAME("data_ptr"))()));
  const int threads = nb::cast<int>(torch.threads());
  {
    nb::gil_scoped_release released;
    kernel(threads, data);
  }
  if (dtype == kFloat32)
    return out;
  return out.attr(dtype == kBfloat16 ? ROWSEED_NAME("bfloat16") : ROWSEED_NAME("half"))();
}

nb::object call_linear(nb::handle x_, nb::handle weight_, nb::handle bias_) {
  const Tensor x = read(x_), weight = read(weight_), bias = read_vector(bias_, weight.rows());
  expect(nb::cast<int>(weight_.attr(ROWSEED_NAME("ndim"))) == 2 && weight.columns() == x.columns(),
         "inputs of [..., K] with a weight of [N, K]");
  expect(x.dtype == weight.dtype, "inputs in the dtype of their weight");
  return run(with_columns(x_, weight.rows()), x.dtype,
             [&](int threads, float *y) { linear(threads, x, weight, bias, y); });
}

nb::object call_attention(nb::handle query, nb::handle key, nb::handle value, nb::handle sees, float scale, float cap) {
  Attention call{read(query), read(key), read(value), read(sees, true), scale, cap, nullptr};
  const int64_t *q = call.query.size, *k = call.key.size, *v = call.value.size, *m = call.sees.size;
  expect(q[0] == k[0] && k[1] && q[1] % k[1] == 0 && q[3] == k[3] && std::equal(k, k + 3, v),
         "queries of [B, heads, T, D], with keys and values of [B, groups, S, D]");
  expect(m[0] == q[0] && m[1] == 1 && m[2] == q[2] && m[3] == k[2] && (m[3] < 2 || call.sees.stride[3] == 1),
         "a mask of [B, 1, T, S], whose last axis is contiguous");
  return run(nb::make_tuple(q[0], q[2], q[1], v[3]), call.query.dtype,
             [&](int threads, float *out) { call.out = out, attention(threads, call); });
}

nb::object call_mean(nb::handle x_) {
  const Tensor x = read(x_);
  return run(with_columns(x_, 1), x.dtype, [&](int threads, float *y) { mean(threads, x, y); });
}

nb::object call_norm(nb::handle x_, nb::handle weight_, nb::handle bias_, double epsilon, bool centred) {
  const Tensor x = read(x_), weight = read_vector(weight_, x.columns()), bias = read_vector(bias_, x.columns());
  return run(with_columns(x_, x.columns()), x.dtype,
             [&](int threads, float *y) { norm(threads, x, weight, bias, epsilon, centred, y); });
}

nb::object call_elementwise(nb::handle x_, void (*kernel)(int, const Tensor &, float *)) {
  const Tensor x = read(x_);
  return run(nb::make_tuple(x_.attr(ROWSEED_NAME("shape"))), x.dtype,
             [&](int threads, float *y) { kernel(threads, x, y); });
}

} // namespace

NB_MODULE(ROWSEED_MODULE, module) {
  const nb::object package = nb::module_::import_("torch");
  const auto kept = [&](const char *name) { return nb::object(package.attr(name)).release(); };
  nb::dict options;
  options["dtype"] = package.attr("float32"), options["device"] = package.attr("device")("cpu");
  torch = {kept("Tensor"),
           nb::object(package.attr("nn").attr("Parameter")).release(),
           kept("empty"),
           kept("get_num_threads"),
           options.release(),
           kept("bool"),
           {kept("float32"), kept("bfloat16"), kept("float16")}};

  const auto optional = nb::arg().none();
  module.def("use_openmp", [](uintptr_t address) { cpu::use_openmp(reinterpret_cast<cpu::OpenMp>(address)); });
  module.def("linear", call_linear, nb::arg(), nb::arg(), optional);
  module.def("attention", call_attention);
  module.def("mean", call_mean);
  module.def("norm", call_norm, nb::arg(), optional, optional, nb::arg(), nb::arg());
  const std::pair<const char *, void (*)(int, const Tensor &, float *)> functions[] = {
      {"sin", elementwise<function::sin>},         {"cos", elementwise<function::cos>},
      {"tanh", elementwise<hyperbolic_tangent>},   {"rsqrt", elementwise<function::rsqrt>},
      {"sigmoid", elementwise<function::sigmoid>}, {"silu", elementwise<function::silu>},
      {"gelu", elementwise<function::gelu>},       {"gelu_tanh", elementwise<function::gelu_tanh>}};
  for (const auto &named : functions)
    module.def(named.first, [kernel = named.second](nb::handle x) { return call_elementwise(x, kernel); });
}
