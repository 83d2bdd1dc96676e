// Reads a kernel's Python arguments into plain structs, and calls it without the GIL.
//
// A tensor is read through its Python attributes, so the extensions do not link against torch, and one build serves
// all its versions. The caller has checked that each tensor holds its values behind its pointer.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "batch.h"

namespace rowseed::binding {

namespace nb = nanobind;

// Torch's name and the bytes of each Dtype.
constexpr std::pair<const char *, int> kDtypes[] = {{"float32", 4}, {"bfloat16", 2}, {"float16", 2}, {"float64", 8},
                                                    {"int64", 8},   {"int32", 4},    {"int16", 2},   {"int8", 1},
                                                    {"uint64", 8},  {"uint32", 4},   {"uint16", 2},  {"uint8", 1}};
inline std::array<PyObject *, std::size(kDtypes)> torch_dtypes;

// A lookup finds an interned string by its address.
inline nb::handle intern(const char *name) { return PyUnicode_InternFromString(name); }

inline void expect(bool holds, const char *otherwise = "a call does not fit this build of rowseed: build it again") {
  if (!holds)
    throw nb::type_error(otherwise);
}

inline void read_axes(nb::handle source, int64_t (&axes)[3], int unit) {
  const auto items = nb::cast<nb::tuple>(source);
  expect(items.size() <= 3, "a kernel takes tensors of at most three dimensions");
  for (size_t axis = 0; axis < items.size(); ++axis)
    axes[axis] = nb::cast<int64_t>(items[axis]) * unit;
}

// All but the sizes.
inline void read_layout(nb::handle tensor, Array &array) {
  static const nb::handle kDtype = intern("dtype"), kDataPtr = intern("data_ptr"), kStride = intern("stride");
  const nb::object dtype = tensor.attr(kDtype);
  const size_t code = std::find(torch_dtypes.begin(), torch_dtypes.end(), dtype.ptr()) - torch_dtypes.begin();
  expect(code < torch_dtypes.size(), "a kernel cannot read this tensor's dtype");
  array.dtype = Dtype(code);
  array.data = reinterpret_cast<char *>(nb::cast<uintptr_t>(tensor.attr(kDataPtr)()));
  read_axes(tensor.attr(kStride)(), array.stride, kDtypes[code].second);
}

template <class T> void read(nb::handle source, T &value);

template <class... Fields> void read_fields(nb::handle source, Fields &...fields) {
  const auto items = nb::cast<nb::tuple>(source);
  expect(items.size() == sizeof...(Fields));
  size_t position = 0;
  (read(nb::handle(items[position++]), fields), ...);
}

template <class T> constexpr bool kIsTuple = false;
template <class... Fields> constexpr bool kIsTuple<std::tuple<Fields...>> = true;

#define ROWSEED_INTERN(name, ...) intern(#name),

// `value` starts as zeros.
template <class T> void read(nb::handle source, T &value) {
  if constexpr (std::is_enum_v<T> || std::is_pointer_v<T>) {
    value = T(nb::cast<intptr_t>(source));
  } else if constexpr (std::is_same_v<T, Array>) {
    static const nb::handle kShape = intern("shape");
    if (source.is_none())
      return;
    read_layout(source, value);
    read_axes(source.attr(kShape), value.size, 1);
  } else if constexpr (std::is_same_v<T, Column>) {
    const bool is_integer = nb::isinstance<nb::int_>(source);
    if (!is_integer && !nb::isinstance<nb::float_>(source))
      return read_layout(source, value.array);
    value.scalar_integer = is_integer ? nb::cast<int64_t>(source) : 0;
    value.scalar_real = float(is_integer ? double(value.scalar_integer) : nb::cast<double>(source));
  } else if constexpr (std::is_same_v<T, Batch>) {
    nb::handle settings;
    read_fields(source, value.logits, settings, value.allowed, value.index, value.slots, value.first_id, value.mode,
                value.drafts, value.scored);
    expect(nb::len(settings) == setting::kCount);
    static const nb::handle kNames[] = {ROWSEED_SETTINGS(ROWSEED_INTERN)};
    for (int which = 0; which < setting::kCount; ++which)
      read(nb::object(settings[kNames[which]]), value.settings[which]);
    value.requests = value.logits.size[0], value.positions = value.logits.size[1], value.columns = value.logits.size[2];
  } else if constexpr (std::is_same_v<T, Outputs>) {
    std::array<Array, sizeof(Outputs) / sizeof(Array)> arrays{};
    std::apply([&](auto &...each) { read_fields(source, each...); }, arrays);
    value = bit_cast<Outputs>(arrays);
  } else if constexpr (std::is_same_v<T, Penalties>) {
    nb::handle settings;
    read_fields(source, value.logits, settings, value.source, value.prompt_tokens, value.output_tokens,
                value.bias_tokens, value.bias_values, value.index, value.slots);
    read_fields(nb::tuple(settings.attr("values")()), value.repetition, value.frequency, value.presence);
    value.vocab = value.logits.size[1];
  } else if constexpr (std::is_same_v<T, Requests>) {
    nb::handle for_staged;
    read_fields(source, value.integers, value.reals, value.breakers, value.served, value.prompt_tokens,
                value.output_tokens, value.slot_tokens, value.prompt_lengths, for_staged, for_staged, for_staged,
                for_staged);
    const int64_t bias_room = value.reals.size[1] - sizeof(RequestReals) / sizeof(float);
    expect(value.integers.size[1] == int64_t(sizeof(RequestIntegers) / sizeof(int64_t)) + kMaxEndTokens + bias_room);
  } else if constexpr (kIsTuple<T>) {
    std::apply([&](auto &...each) { read_fields(source, each...); }, value);
  } else {
    value = nb::cast<T>(source);
  }
}

template <class Result, class... Arguments>
void def(nb::module_ &module, const char *name, Result (*kernel)(Arguments...)) {
  for (size_t code = 0; code < torch_dtypes.size(); ++code) // torch keeps these alive
    torch_dtypes[code] = nb::module_::import_("torch").attr(kDtypes[code].first).ptr();
  module.def(name, [kernel](nb::args given) {
    std::tuple<std::decay_t<Arguments>...> arguments{};
    read(given, arguments);
    nb::gil_scoped_release released;
    return std::apply(kernel, arguments);
  });
}

} // namespace rowseed::binding
