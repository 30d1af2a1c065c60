#include "runtime/schedule.h"

#include <algorithm>
#include <numeric>

#include "runtime/support.h"

namespace forecheck {
namespace {

// Keys are stored as columns, so neighbouring rows share cache lines, and storing one touches a line for each
// dimension.
constexpr int kStoredTogether = 32, kStoreCycles = 8;

int parts_of(const Operation& map) {
  const bool divides = map.granule > 0 && map.granule % kRowPadding == 0 && map.width % map.granule == 0;
  return divides ? map.width / map.granule : 1;
}

class Scheduler {
 public:
  explicit Scheduler(const std::vector<Operation>& operations) : operations_(operations), places_(operations.size()) {}

  void add(const Operation& operation) {
    int ready = floor_ - 1;  // the last step that it must follow, or be part of
    for (const Value& input : operation.inputs) ready = std::max(ready, places_[input.buffer].step);
    Place& place = places_[operation.result.buffer];
    if (operation.map) {
      place = place_map(operation, ready);
      Maps& maps = task(place).maps;
      maps.parts = std::gcd(maps.parts, reads_its_own_columns(operation, place) ? parts_of(operation) : 1);
      maps.operations.push_back(&operation);
    } else {
      place = new_task(operation.run ? int(steps.size()) : ready + 1, &operation);
    }
    // What passes through the cache shows in no input, so nothing may overtake one that may read it.
    if (operation.run) floor_ = place.step + 1;
  }

  std::vector<Step> steps;

 private:
  struct Place {
    int step, task;

    bool operator==(const Place& other) const { return step == other.step && task == other.task; }
  };

  Task& task(Place place) { return steps[place.step].tasks[place.task]; }

  Place new_task(int step, const Operation* head) {
    steps.resize(std::max<size_t>(steps.size(), step + 1));
    steps[step].tasks.push_back({head, {}});
    return {step, int(steps[step].tasks.size()) - 1};
  }

  // In the task that makes its latest inputs if it can, and else among the next step's maps.
  Place place_map(const Operation& map, int ready) {
    std::vector<Place> sources;
    for (const Value& input : map.inputs)
      if (places_[input.buffer].step == ready) sources.push_back(places_[input.buffer]);
    if (!sources.empty() && size_t(std::count(sources.begin(), sources.end(), sources[0])) == sources.size())
      if (!task(sources[0]).head || is_epilogue(map, sources[0])) return sources[0];
    for (size_t i = 0; size_t(ready + 1) < steps.size() && i < steps[ready + 1].tasks.size(); i++)
      if (!steps[ready + 1].tasks[i].head) return {ready + 1, int(i)};
    return new_task(ready + 1, nullptr);
  }

  // A product's thread takes the same columns of each band, so that an epilogue can join gate and up.
  bool is_epilogue(const Operation& map, Place place) {
    const auto& [head, maps] = task(place);
    const bool fits = map.width == head->width || (head->plan && 2 * map.width == head->width);
    return fits && !map.stores && map.granule == kRowPadding && map.width % kRowPadding == 0 && head->granule > 0 &&
           head->granule % kRowPadding == 0 && (maps.parts == 0 || maps.parts == parts_of(map)) &&
           reads_its_own_columns(map, place);
  }

  // Whether a part of `map` needs only the same part of what its task makes.
  bool reads_its_own_columns(const Operation& map, Place place) {
    return std::all_of(map.inputs.begin(), map.inputs.end(), [&](const Value& input) {
      const Operation& source = operations_[input.buffer];
      return !(places_[input.buffer] == place) ||
             (input.width == map.width && input.offset % map.width == 0 && (!source.map || source.width == map.width));
    });
  }

  const std::vector<Operation>& operations_;
  std::vector<Place> places_;  // by buffer
  int floor_ = 0;
};

// Threads divide the rows, and the columns too where the rows are few.
Work plan_maps(const Pass& pass, const Maps& maps) {
  const int rows = int(pass.rows.size());
  Effort effort;
  bool stores = false;
  for (const Operation* map : maps.operations) {
    effort.cycles += int64_t(pass.count(map->result)) * map->width * (map->stores ? kStoreCycles : 1);
    stores |= map->stores;
  }
  const int threads = pass.pool.threads_for(effort);
  const int together = stores ? int(std::clamp<int64_t>(int64_t(rows) * maps.parts / threads, 1, kStoredTogether)) : 1;
  const int runs = divide_up(rows, together);
  const int pieces = threads == 1 ? 1 : std::min(maps.parts, divide_up(2 * threads, runs));
  return {runs * pieces, effort, [&pass, &maps, rows, together, runs, pieces](int item) {
            const int64_t piece = item / runs, first = item % runs * together;
            for (int row = int(first); row < std::min<int>(rows, first + together); row++)
              maps.apply(pass, row, int(maps.parts * piece / pieces), int(maps.parts * (piece + 1) / pieces));
          }};
}

}  // namespace

std::vector<Step> schedule(const std::vector<Operation>& operations, size_t first, size_t end) {
  Scheduler scheduler(operations);
  for (size_t i = first; i < end; i++) scheduler.add(operations[i]);
  return std::move(scheduler.steps);
}

std::vector<const Operation*> Step::operations() const {
  std::vector<const Operation*> all;
  for (const auto& [head, maps] : tasks) {
    if (head) all.push_back(head);
    all.insert(all.end(), maps.operations.begin(), maps.operations.end());
  }
  return all;
}

void Step::run(const Pass& pass) const {
  std::vector<Work> works;
  Work all;
  for (const auto& [head, maps] : tasks) {
    if (head ? pass.count(head->result) == 0 : pass.rows.empty()) continue;
    if (head && head->run) return head->run(pass, head->result, maps);
    works.push_back(head ? head->plan(pass, head->result, maps) : plan_maps(pass, maps));
    all.items += works.back().items, all.effort = all.effort + works.back().effort;
  }
  pass.pool.for_each(all.items, all.effort, [&](int item, int) {
    const Work* work = works.data();
    for (; item >= work->items; work++) item -= work->items;
    work->run(item);
  });
}

}  // namespace forecheck
