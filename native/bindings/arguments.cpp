#include "bindings/arguments.h"

#include <algorithm>
#include <array>
#include <limits>

namespace plait {

namespace {

constexpr const char* kNames[] = {"x",           "out",         "op",        "root",    "counts",
                                  "send_counts", "recv_counts", "dst",       "src",     "tag",
                                  "async_op",    "algorithm",   "precision", "indices", "obj",
                                  "objs",        "_label",      "_alias",    "_at_most"};
static_assert(std::size(kNames) == static_cast<unsigned>(Parameter::kCount));

// The position of `text` among `names`, or their number. Literals in a program are interned, so
// comparing pointers nearly always finds it.
template <const auto& names>
std::size_t position_of(PyObject* text) {
  constexpr std::size_t count = std::size(names);
  static const auto interned = [] {
    std::array<PyObject*, count> result;
    std::ranges::transform(names, result.begin(), PyUnicode_InternFromString);
    return result;
  }();
  std::size_t position = std::ranges::find(interned, text) - interned.begin();
  if (position < count) return position;
  const auto equal = [&](PyObject* name) { return PyUnicode_Compare(name, text) == 0; };
  return std::ranges::find_if(interned, equal) - interned.begin();
}

template <const auto& names>
std::size_t read_choice(nb::handle value, const char* role) {
  const bool is_text = PyUnicode_Check(value.ptr());
  if (is_text) {
    const std::size_t position = position_of<names>(value.ptr());
    if (position < std::size(names)) return position;
  }
  std::string choices;
  for (const char* choice : names) choices += std::string(", '") + choice + "'";
  raise(is_text ? PyExc_ValueError : PyExc_TypeError,
        role + (" must be one of " + choices.substr(2)) + ", not " + shown(value));
}

// Beyond 64 bits it saturates, which every caller's range then refuses.
std::int64_t read_integer(nb::handle value, const char* role) {
  if (!PyIndex_Check(value.ptr())) {
    raise(PyExc_TypeError, role + (" must be an integer, not " + kind_of(value)));
  }
  const std::int64_t number = PyNumber_AsSsize_t(value.ptr(), nullptr);
  if (number == -1 && PyErr_Occurred()) throw nb::python_error();
  return number;
}

bool contains(const std::vector<Parameter>& parameters, Parameter parameter) {
  return std::ranges::find(parameters, parameter) != parameters.end();
}

}  // namespace

const char* name_of(Parameter parameter) { return kNames[static_cast<unsigned>(parameter)]; }

Arguments::Arguments(const Signature& signature, PyObject* const* values, std::size_t count,
                     PyObject* keywords)
    : name(signature.name) {
  if (count > signature.positional.size()) {
    refuse("takes at most " + std::to_string(signature.positional.size()) +
           " positional arguments, but got " + std::to_string(count));
  }
  for (std::size_t i = 0; i < count; ++i) {
    values_[static_cast<unsigned>(signature.positional[i])] = values[i];
  }
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    PyObject* keyword = PyTuple_GET_ITEM(keywords, i);
    const std::size_t position = position_of<kNames>(keyword);
    const auto parameter = static_cast<Parameter>(position);
    if (!contains(signature.keyword_only, parameter) &&
        !contains(signature.positional, parameter)) {
      refuse("got an unexpected keyword argument " + shown(keyword));
    }
    if (values_[position]) refuse("got multiple values for argument " + shown(keyword));
    values_[position] = values[count + i];
  }
  for (Parameter parameter : signature.required) {
    if (!(*this)[parameter]) refuse_absent(parameter);
  }
}

void Arguments::require(Parameter parameter) const {
  if (!values_[static_cast<unsigned>(parameter)]) refuse_absent(parameter);
}

void Arguments::refuse(const std::string& problem) const {
  raise(PyExc_TypeError, name.text + ("() " + problem));
}

void Arguments::refuse_absent(Parameter parameter) const {
  refuse(std::string("needs the argument '") + name_of(parameter) + "'");
}

bool Arguments::truth(Parameter parameter) const {
  const int result = PyObject_IsTrue((*this)[parameter].ptr());
  if (result < 0) throw nb::python_error();
  return result;
}

Operator Arguments::read_op() const {
  return static_cast<Operator>(read_choice<kOperatorNames>((*this)[Parameter::op], "op"));
}

Precision Arguments::precision() const {
  const nb::handle value = (*this)[Parameter::precision];
  return static_cast<Precision>(read_choice<kPrecisionNames>(value, "precision"));
}

int Arguments::rank(Parameter parameter, int ranks, int absent) const {
  const nb::handle value = (*this)[parameter];
  if (!value) return absent;
  const std::int64_t rank = read_integer(value, name_of(parameter));
  if (rank < 0 || rank >= ranks) {
    raise(PyExc_ValueError, name_of(parameter) + (" " + shown(value)) +
                                " is not among ranks 0 to " + std::to_string(ranks - 1));
  }
  return rank;
}

std::uint32_t Arguments::tag() const {
  const nb::handle value = (*this)[Parameter::tag];
  const std::int64_t tag = value ? read_integer(value, "tag") : 0;
  if (tag < 0 || tag > std::numeric_limits<std::uint32_t>::max()) {
    raise(PyExc_ValueError, "tag must be from 0 to 2**32 - 1, not " + shown(value));
  }
  return tag;
}

std::vector<std::int64_t> read_counts(nb::handle value, Parameter parameter, int ranks) {
  const std::string role = name_of(parameter);
  nb::object items = nb::borrow(value);
  if (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr()) && nb::hasattr(value, "tolist")) {
    items = value.attr("tolist")();
  }
  if (PyUnicode_Check(items.ptr()) || !PySequence_Check(items.ptr())) {
    raise(PyUnicode_Check(items.ptr()) ? PyExc_ValueError : PyExc_TypeError,
          role + " must be a number of rows for each rank" +
              (parameter == Parameter::counts ? ", or 'auto'" : "") + ", not " + shown(value));
  }
  std::vector<std::int64_t> counts;
  for (nb::handle item : items) {
    counts.push_back(read_integer(item, "a count"));
    // The bound keeps sums of counts far from overflow.
    if (counts.back() < 0 || counts.back() >> 44) {
      raise(PyExc_ValueError, role + " holds " + shown(item) + ", which is not a number of rows");
    }
  }
  if (std::ssize(counts) != ranks) {
    raise(PyExc_ValueError, role + " has " + std::to_string(counts.size()) + " entries for " +
                                std::to_string(ranks) + " ranks");
  }
  return counts;
}

}  // namespace plait
