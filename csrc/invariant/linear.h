// y = x w^T + bias, in an order that depends on nothing but the length of the rows.
//
// An output starts as its bias. Its terms are cut into blocks of 768, and each block's total is added in turn. In a
// block, term k joins partial sum k % 16 by one fused multiply-add. The 16 sums are then halved four times: sum i takes
// sum i + 8, then i + 4, i + 2 and i + 1. A block's last terms are padded with zeros to a multiple of 16.
//
// All else in this file, the tiles, the copies and the threads, only decides which outputs share their loads.
#pragma once

#include "parallel.h"
#include "vectors.h"

namespace rowseed::invariant {
namespace product {

constexpr int kBlock = 768, kSums = 16;
constexpr int kParts = kSums / kWidth; // vectors that hold one output's partial sums

constexpr int kTileRows = 4, kTileColumns = kWidth == 16 ? 6 : 3; // what the registers hold
constexpr int kChunkRows = 128;                                   // of x, whose block stays in the second cache
constexpr int kFewRows = 16;                                      // too few to repay a copy of the weights
constexpr int kPanel = 48;             // columns of a transposed weight that are copied at once
constexpr int kPitch = kBlock + kSums; // of a copy's rows, so that they share no set of a cache

// The lanes of `a` whose bit `half` is set change places with those of `b` whose bit is clear.
template <uint32_t half, size_t... i> ROWSEED_INLINE void trade(Floats &a, Floats &b, std::index_sequence<i...>) {
#ifdef __clang__
  const Floats low = __builtin_shufflevector(a, b, (i & half ? kWidth + i - half : i)...);
  b = __builtin_shufflevector(a, b, (i & half ? kWidth + i : i + half)...);
#else
  const Floats low = __builtin_shuffle(a, b, Words{(i & half ? kWidth + i - half : i)...});
  b = __builtin_shuffle(a, b, Words{(i & half ? kWidth + i : i + half)...});
#endif
  a = low;
}

template <int half = kWidth / 2> ROWSEED_INLINE void transpose(Floats *square) {
  ROWSEED_UNROLL_FULLY
  for (int i = 0; i < kWidth; ++i)
    if (!(i & half))
      trade<half>(square[i], square[i + half], std::make_index_sequence<kWidth>());
  if constexpr (half > 1)
    transpose<half / 2>(square);
}

// Leaves the total of vector i in lane i of the first.
template <int half = kWidth / 2> ROWSEED_INLINE void fold_all(Floats *sums) {
  ROWSEED_UNROLL_FULLY
  for (int i = 0; i < half; ++i) {
    trade<half>(sums[i], sums[i + half], std::make_index_sequence<kWidth>());
    sums[i] += sums[i + half];
  }
  if constexpr (half > 1)
    fold_all<half / 2>(sums);
}

// One block of a few rows and a few columns.
struct Tile {
  const Floats *x; // as [part, step, row], in the order of their use
  const char *weights;
  int64_t weight_stride, steps;
  const float *before; // the biases, with a stride of 0, or the outputs so far
  float *y;
  int64_t before_stride, y_stride, rows, columns;
};

// With `streams`, the weights come from memory, so it asks for those of the next columns.
template <int rows, Dtype dtype, bool streams> [[gnu::noinline]] void multiply(const Tile &tile) {
  constexpr int kOutputs = rows * kTileColumns, kPadded = ceil_div(kOutputs, kWidth) * kWidth;
  Floats parts[kParts][kPadded];
  for (int part = 0; part < kParts; ++part) {
    Floats sums[kOutputs] = {};
    const Floats *x = tile.x + part * tile.steps * kTileRows;
    const char *at = tile.weights + part * kWidth * bytes_of(dtype);
    for (int64_t step = 0; step < tile.steps; ++step, x += kTileRows, at += kSums * bytes_of(dtype)) {
      Floats weights[kTileColumns];
      ROWSEED_UNROLL_FULLY
      for (int n = 0; n < kTileColumns; ++n) {
        weights[n] = load<dtype>(at + n * tile.weight_stride);
        if (streams)
          __builtin_prefetch(at + (n + kTileColumns) * tile.weight_stride, 0, 2);
      }
      ROWSEED_UNROLL_FULLY
      for (int i = 0; i < kOutputs; ++i)
        sums[i] = fused(x[i / kTileColumns], weights[i % kTileColumns], sums[i]);
    }
    ROWSEED_UNROLL_FULLY
    for (int i = 0; i < kPadded; ++i)
      parts[part][i] = i < kOutputs ? sums[i] : Floats{};
  }
  for (int half = kParts / 2; half; half /= 2)
    for (int part = 0; part < half; ++part) {
      ROWSEED_UNROLL_FULLY
      for (int i = 0; i < kOutputs; ++i)
        parts[part][i] += parts[part + half][i];
    }

  float totals[kPadded];
  ROWSEED_UNROLL_FULLY
  for (int i = 0; i < kOutputs; i += kWidth) {
    fold_all(parts[0] + i);
    memcpy(totals + i, parts[0] + i, sizeof(Floats));
  }
  const Tile own = tile; // which no store can change
  for (int m = 0; m < rows && m < own.rows; ++m)
    for (int n = 0; n < kTileColumns && n < own.columns; ++n)
      own.y[m * own.y_stride + n] = own.before[m * own.before_stride + n] + totals[m * kTileColumns + n];
}

// All the rows, a tile at a time, with between() before each. A last tile's spare rows are computed and dropped.
template <Dtype dtype, bool streams, class Between> void multiply_rows(Tile tile, Between between) {
  for (; tile.rows > 0; tile.rows -= kTileRows) {
    between();
    tile.rows == 1 ? multiply<1, dtype, streams>(tile) : multiply<kTileRows, dtype, streams>(tile);
    tile.x += tile.steps * kParts * kTileRows;
    tile.before += kTileRows * tile.before_stride, tile.y += kTileRows * tile.y_stride;
  }
}

// Some rows of x, and their outputs.
struct Chunk {
  const Tensor &x, &weight;
  const float *bias;
  float *y;
  int64_t first_row, rows;

  int64_t terms(int64_t first) const { return std::min<int64_t>(kBlock, x.columns() - first); }
  int64_t vectors_a_block() const { return ceil_div(rows, kTileRows) * kTileRows * kBlock / kWidth; }

  // Copies the block of x that starts at the term `first`, for Tile::x.
  void pack(int64_t first, Floats *packed) const {
    const int64_t count = terms(first), steps = ceil_div(count, kSums);
    alignas(64) float values[kBlock];
    std::fill(values + count, values + steps * kSums, 0.f);
    for (int64_t m = 0; m < rows; ++m) {
      x.widen(x.row(first_row + m), first, count, values);
      Floats *to = packed + m / kTileRows * kTileRows * steps * kParts + m % kTileRows;
      for (int part = 0; part < kParts; ++part)
        for (int64_t step = 0; step < steps; ++step, to += kTileRows)
          memcpy(to, values + step * kSums + part * kWidth, sizeof *to);
    }
  }

  // As GPT-2 keeps it, with one term's weights side by side.
  bool transposed() const { return weight.stride[2] == bytes_of(weight.dtype) && weight.stride[3] > weight.stride[2]; }
  int64_t columns_at_once() const { return transposed() ? kPanel : kTileColumns; }

  // Copies `count` terms of some columns as floats, and pads them with zeros to whole steps and tiles.
  [[gnu::noinline]] const float *copy(const char *weights, int64_t count, int64_t columns) const {
    static thread_local Scratch scratch;
    float *to = scratch.floats(kPanel * kPitch);
    const int64_t step = weight.stride[3], whole = columns == kPanel ? count / kWidth * kWidth : 0;
    with_dtype(weight.dtype, [=](auto dtype) {
      for (int64_t k = 0; k < whole; k += kWidth)
        for (int n = 0; n < kPanel; n += kWidth) {
          Floats square[kWidth];
          ROWSEED_UNROLL_FULLY
          for (int i = 0; i < kWidth; ++i) {
            square[i] = load<dtype>(weights + (k + i) * step + n * bytes_of(dtype));
            __builtin_prefetch(weights + (k + i) * step + (n + kPanel) * bytes_of(dtype), 0, 2);
          }
          transpose(square);
          ROWSEED_UNROLL_FULLY
          for (int i = 0; i < kWidth; ++i)
            *reinterpret_cast<Floats *>(to + (n + i) * kPitch + k) = square[i];
        }
    });
    for (int64_t n = 0; n < ceil_div(columns, kTileColumns) * kTileColumns; ++n) {
      if (n < columns)
        weight.widen(weights + n * weight.stride[2], whole, count - whole, to + n * kPitch + whole);
      std::fill(to + n * kPitch + (n < columns ? count : 0), to + n * kPitch + ceil_div(count, kSums) * kSums, 0.f);
    }
    return to;
  }

  // Adds that block's totals to the columns from `column` on.
  void add_block(int64_t first, const Floats *packed, int64_t column) const {
    const int64_t count = terms(first), steps = ceil_div(count, kSums), width = weight.rows();
    const int64_t columns = std::min(columns_at_once(), width - column), stride = weight.stride[2];
    const char *weights = weight.row(0, 0, column) + first * weight.stride[3];
    float *out = y + first_row * width + column;
    Tile tile{packed, weights,           stride, steps, first ? out : bias + column,
              out,    first ? width : 0, width,  rows,  columns};
    const bool contiguous = weight.stride[3] == bytes_of(weight.dtype);
    if (rows <= kFewRows && columns == kTileColumns && count % kSums == 0 && contiguous)
      return with_dtype(weight.dtype, [&](auto dtype) { multiply_rows<dtype, true>(tile, [] {}); });

    tile.weights = reinterpret_cast<const char *>(copy(weights, count, columns));
    tile.weight_stride = kPitch * sizeof(float);
    // Each tile asks for its share of the next columns' weights.
    const int64_t share = contiguous ? ceil_div(count * bytes_of(weight.dtype), 64 * ceil_div(rows, kTileRows)) : 0;
    const char *ahead = weights + kTileColumns * stride;
    for (; tile.columns > 0; tile.columns -= kTileColumns) {
      multiply_rows<kFloat32, false>(tile, [&] {
        for (int64_t line = 0; line < share; ++line, ahead += 64)
          for (int n = 0; n < kTileColumns; ++n)
            __builtin_prefetch(ahead + n * stride, 0, 2);
      });
      tile.weights += kTileColumns * tile.weight_stride, tile.before += kTileColumns, tile.y += kTileColumns;
    }
  }
};

} // namespace product

// x is [..., K], weight is [N, K], bias is [N] or None, and y is [..., N].
inline void linear(int threads, const Tensor &x, const Tensor &weight, const Tensor &bias, float *y) {
  using namespace product;
  const int64_t depth = x.columns(), width = weight.rows();
  const std::vector<float> biases = bias.widened(width, 0);
  for (int64_t m = 0; m < x.rows() && !depth; ++m)
    std::copy(biases.begin(), biases.end(), y + m * width);

  static thread_local Scratch scratch;
  for (int64_t first_row = 0; first_row < x.rows(); first_row += kChunkRows) {
    const Chunk chunk{x, weight, biases.data(), y, first_row, std::min<int64_t>(kChunkRows, x.rows() - first_row)};
    // A few rows take all their blocks in one pass, which reads the weights in the order of memory.
    const int64_t span = chunk.rows <= kFewRows ? depth : kBlock, room = chunk.vectors_a_block();
    for (int64_t start = 0; start < depth; start += span) {
      const int64_t terms = std::min(span, depth - start), blocks = ceil_div(terms, kBlock);
      Floats *packed = scratch.vectors(blocks * room);
      for (int64_t block = 0; block < blocks; ++block)
        chunk.pack(start + block * kBlock, packed + block * room);
      const int64_t columns = chunk.columns_at_once(), cost = columns * terms * (kFewRows + chunk.rows) / 4;
      for_each(threads, ceil_div(width, columns), cost, [&](int64_t item) {
        for (int64_t block = 0; block < blocks; ++block)
          chunk.add_block(start + block * kBlock, packed + block * room, item * columns);
      });
    }
  }
}

} // namespace rowseed::invariant
