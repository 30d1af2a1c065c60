// Mixture-of-experts operations. A row keeps its experts' outputs side by side, so any row op applies to them.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/graph.h"
#include "runtime/support.h"

namespace forecheck {

const Routing& Graph::routing(int number, const Value& x) const {
  require(routings_.count(number) && routings_.at(number).choices.wanted_only == x.wanted_only,
          "this needs the result of a route, for the same rows");
  return routings_.at(number);
}

int Graph::record_routing(std::vector<Value> inputs, int top_k, std::function<void(const RowSlice&)> choose) {
  const Value keys = inputs[0];
  require(top_k > 0 && top_k <= keys.width, "a router chooses from one to all of the experts");
  const int result = record_row_op(std::move(inputs), 2 * top_k, keys.wanted_only, 0, std::move(choose));
  routings_.emplace(result, Routing{keys.width, top_k, value(result)});
  return result;
}

int Graph::route(int logits_number, int top_k, bool renormalise, std::vector<float> scales) {
  const Value logits = value(logits_number);
  require(scales.size() == size_t(logits.width), "route needs a scale for each expert");
  return record_routing({logits}, top_k, [=](const RowSlice& slice) {
    choose_experts(slice.data(logits), scales, top_k, renormalise, slice.out());
  });
}

int Graph::route_by_keys(int keys_number, int scores_number, int top_k, std::optional<float> epsilon, float scale) {
  const Value keys = value(keys_number), scores = value(scores_number);
  require(keys.width == scores.width, "route_by_keys needs a key and a score for each expert");
  return record_routing({keys, scores}, top_k, [=](const RowSlice& slice) {
    choose_experts_by_keys(slice.data(keys), slice.data(scores), keys.width, top_k, epsilon, scale, slice.out());
  });
}

int Graph::mask_groups(int keys_number, int groups, int top_groups) {
  const Value keys = value(keys_number);
  require(top_groups > 0 && top_groups <= groups && groups <= keys.width / 2 && keys.width % groups == 0,
          "mask_groups needs equal groups of two or more experts, and keeps from one to all of them");
  return record_row_op({keys}, keys.width, keys.wanted_only, 0, [=](const RowSlice& slice) {
    keep_best_groups(slice.data(keys), keys.width, groups, top_groups, slice.out());
  });
}

void Graph::adopt_experts(const Matrix* matrix, const Routing& routing) {
  require(matrix && matrix->rows() % (routing.experts * kRowPadding) == 0 &&
              (!matrix->cache() || matrix->chunk_rows() * int64_t(routing.experts) == matrix->rows()),
          "a matrix of experts needs as many padded rows for each, which are one chunk if it is streamed");
  adopt_cache(*matrix, WeightCache::kSparse);
}

// Lists the chunks of the chosen experts in the order in which `multiply_experts` uses them.
static std::vector<int> expert_chunks(const Pass& pass, const Routing& routing,
                                      const std::vector<std::shared_ptr<Matrix>>& matrices) {
  const ExpertGroups groups(pass, routing);
  std::vector<int> chunks;
  for (const std::shared_ptr<Matrix>& matrix : matrices)
    for (const ExpertGroups::Group& group : groups.groups) chunks.push_back(matrix->first_chunk() + group.expert);
  return chunks;
}

void Graph::prefetch_experts(int routing_number, std::vector<std::shared_ptr<Matrix>> matrices,
                             std::optional<int> guess_number, std::vector<std::shared_ptr<Matrix>> next_matrices) {
  const Value choices = value(routing_number);
  const Routing routing = this->routing(routing_number, choices);
  const Routing guess = this->routing(guess_number.value_or(routing_number), choices);
  require(!matrices.empty(), "prefetch_experts needs streamed matrices");
  for (const auto& [listed, chosen] : {std::pair(&matrices, &routing), std::pair(&next_matrices, &guess)})
    for (const std::shared_ptr<Matrix>& matrix : *listed) {
      adopt_experts(matrix.get(), *chosen);
      require(matrix->cache() != nullptr, "prefetch_experts needs streamed matrices");
    }
  record_run({routing.choices, guess.choices}, 1, choices.wanted_only,
             [=, cache = weight_cache_](const Pass& pass, const Value&) {
               cache->prefetch(WeightCache::kSparse, expert_chunks(pass, routing, matrices),
                               expert_chunks(pass, guess, next_matrices));
             });
}

int Graph::expert_linear(int x_number, int routing_number, std::shared_ptr<Matrix> weights, std::vector<float> bias) {
  const Value x = value(x_number);
  const Routing routing = this->routing(routing_number, x);
  adopt_experts(weights.get(), routing);
  require(bias.empty() || bias.size() == size_t(weights->rows()), "expert_linear needs a bias for each row or none");
  require(
      x.width == weights->columns() || x.width == int64_t(routing.top_k) * round_up(weights->columns(), kRowPadding),
      "expert_linear needs a matrix with a column for each input");
  const int height = weights->rows() / routing.experts;
  const auto shifts = std::make_shared<const std::vector<float>>(std::move(bias));
  return record_run({x, routing.choices}, routing.top_k * height, x.wanted_only,
                    [=, add = kernels_.add](const Pass& pass, const Value& out) {
                      weights->multiply_experts(pass, routing, x, out);
                      if (shifts->empty()) return;
                      pass.for_rows(out, [&](int row) {
                        for (int rank = 0; rank < routing.top_k; rank++) {
                          float* own = pass.at(out, row) + rank * height;
                          add(own, shifts->data() + routing.expert(pass, row, rank) * height, height, own);
                        }
                      });
                    });
}

// Each head is an expert that every row chooses.
int Graph::head_linear(int x, int heads, std::shared_ptr<Matrix> weights) {
  const int every_head = record_routing({value(columns(x, 0, heads))}, heads, [heads](const RowSlice& slice) {
    std::iota(slice.out(), slice.out() + heads, 0.f);
    std::fill_n(slice.out() + heads, heads, 1.f);
  });
  return expert_linear(x, every_head, std::move(weights), {});
}

int Graph::combine(int x_number, int routing_number, int width) {
  const Value x = value(x_number);
  const Routing routing = this->routing(routing_number, x);
  require(width > 0 && width <= x.width && x.width == int64_t(routing.top_k) * round_up(width, kRowPadding),
          "combine needs a padded result for each of a row's experts");
  return record_row_op({x, routing.choices}, width, x.wanted_only, 0,
                       [=, add_scaled = kernels_.add_scaled](const RowSlice& slice) {
                         const int padded = x.width / routing.top_k;
                         std::fill_n(slice.out(), padded, 0.f);
                         for (int rank = 0; rank < routing.top_k; rank++)
                           add_scaled(slice.data(x) + rank * padded, routing.weight(slice.pass, slice.index(), rank),
                                      width, slice.out());
                       });
}

int Graph::scatter(int x_number, std::vector<int> indices, int width, std::optional<int> routing_number) {
  const Value x = value(x_number);
  const bool is_routed = routing_number.has_value();
  const Routing routing = is_routed ? this->routing(*routing_number, x) : Routing{1, 1, x};
  const int height = x.width / routing.top_k;
  require(width > 0 && width <= kMaxSize && indices.size() == size_t(height) * routing.experts &&
              std::all_of(indices.begin(), indices.end(), [=](int index) { return index < width; }),
          "scatter needs a place within the width for each column");
  return record_row_op({x, routing.choices}, width, x.wanted_only, 0, [=](const RowSlice& slice) {
    float* const out = slice.out();
    std::fill_n(out, width, -INFINITY);
    for (int rank = 0; rank < routing.top_k; rank++) {
      const int* own =
          indices.data() + size_t(is_routed ? routing.expert(slice.pass, slice.index(), rank) : 0) * height;
      const float* results = slice.data(x) + rank * height;
      for (int i = 0; i < height; i++)
        if (own[i] >= 0) out[own[i]] = results[i];
    }
  });
}

}  // namespace forecheck
