#include "runtime/schedule.h"

#include <algorithm>
#include <numeric>

#include "runtime/support.h"

namespace forecheck {
namespace {

// Keys are stored transposed, so neighbouring rows share cache lines, and a store touches a line for each dimension.
constexpr int kMaxStoreRows = 32, kStoreCycles = 8;

int parts_of(const Operation& op) {
  const bool divides = op.granularity > 0 && op.granularity % kRowPadding == 0 && op.width % op.granularity == 0;
  return divides ? op.width / op.granularity : 1;
}

class Scheduler {
 public:
  explicit Scheduler(const std::vector<Operation>& operations)
      : operations_(operations), task_ids_(operations.size()) {}

  void add(const Operation& operation) {
    int ready = first_free_step_ - 1;  // the last step that the operation must follow or join
    for (const Value& input : operation.inputs) ready = std::max(ready, task_ids_[input.buffer].step);
    TaskId& id = task_ids_[operation.result.buffer];
    if (operation.row_op) {
      id = assign_row_op(operation, ready);
      FusedOps& row_ops = task(id).row_ops;
      row_ops.parts = std::gcd(row_ops.parts, reads_its_own_columns(operation, id) ? parts_of(operation) : 1);
      row_ops.operations.push_back(&operation);
    } else {
      id = new_task(operation.run ? int(steps.size()) : ready + 1, &operation);
    }
    // A dependency through the KV cache shows in no input, so nothing may overtake an operation that may read it.
    if (operation.run) first_free_step_ = id.step + 1;
  }

  std::vector<Step> steps;

 private:
  struct TaskId {
    int step, task;

    bool operator==(const TaskId& other) const { return step == other.step && task == other.task; }
  };

  Task& task(TaskId id) { return steps[id.step].tasks[id.task]; }

  TaskId new_task(int step, const Operation* producer) {
    steps.resize(std::max<size_t>(steps.size(), step + 1));
    steps[step].tasks.push_back({producer, {}});
    return {step, int(steps[step].tasks.size()) - 1};
  }

  // Puts a row op in the task that makes its latest inputs if it can, or else among the next step's row ops.
  TaskId assign_row_op(const Operation& op, int ready) {
    std::vector<TaskId> sources;
    for (const Value& input : op.inputs)
      if (task_ids_[input.buffer].step == ready) sources.push_back(task_ids_[input.buffer]);
    if (!sources.empty() && size_t(std::count(sources.begin(), sources.end(), sources[0])) == sources.size())
      if (!task(sources[0]).producer || is_epilogue(op, sources[0])) return sources[0];
    for (size_t i = 0; size_t(ready + 1) < steps.size() && i < steps[ready + 1].tasks.size(); i++)
      if (!steps[ready + 1].tasks[i].producer) return {ready + 1, int(i)};
    return new_task(ready + 1, nullptr);
  }

  // A row op may be half as wide as a matmul: a thread takes the same columns of gate and up, so it can join them.
  bool is_epilogue(const Operation& op, TaskId id) {
    const auto& [producer, row_ops] = task(id);
    const bool fits = op.width == producer->width || (producer->plan_matmul && 2 * op.width == producer->width);
    return fits && !op.writes_cache && op.granularity == kRowPadding && op.width % kRowPadding == 0 &&
           producer->granularity > 0 && producer->granularity % kRowPadding == 0 &&
           (row_ops.parts == 0 || row_ops.parts == parts_of(op)) && reads_its_own_columns(op, id);
  }

  // Whether each part of `op` needs only the same part of what its task makes.
  bool reads_its_own_columns(const Operation& op, TaskId id) {
    return std::all_of(op.inputs.begin(), op.inputs.end(), [&](const Value& input) {
      const Operation& source = operations_[input.buffer];
      return !(task_ids_[input.buffer] == id) ||
             (input.width == op.width && input.offset % op.width == 0 && (!source.row_op || source.width == op.width));
    });
  }

  const std::vector<Operation>& operations_;
  std::vector<TaskId> task_ids_;  // by buffer
  int first_free_step_ = 0;
};

// Threads divide the rows, and the columns too where the rows are few.
ParallelLoop plan_row_ops(const Pass& pass, const FusedOps& row_ops) {
  const int rows = int(pass.rows.size());
  LoopCost cost;
  bool writes_cache = false;
  for (const Operation* op : row_ops.operations) {
    cost.cycles += int64_t(pass.count(op->result)) * op->width * (op->writes_cache ? kStoreCycles : 1);
    writes_cache |= op->writes_cache;
  }
  const int threads = pass.pool.threads_for(cost);
  const int item_rows =
      writes_cache ? int(std::clamp<int64_t>(int64_t(rows) * row_ops.parts / threads, 1, kMaxStoreRows)) : 1;
  const int runs = divide_up(rows, item_rows);
  const int pieces = threads == 1 ? 1 : std::min(row_ops.parts, divide_up(2 * threads, runs));
  return {runs * pieces, cost, [&pass, &row_ops, rows, item_rows, runs, pieces](int item) {
            const int64_t piece = item / runs, first = item % runs * item_rows;
            for (int row = int(first); row < std::min<int>(rows, first + item_rows); row++)
              row_ops.apply(pass, row, int(row_ops.parts * piece / pieces), int(row_ops.parts * (piece + 1) / pieces));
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
  for (const auto& [producer, row_ops] : tasks) {
    if (producer) all.push_back(producer);
    all.insert(all.end(), row_ops.operations.begin(), row_ops.operations.end());
  }
  return all;
}

void Step::run(const Pass& pass) const {
  std::vector<ParallelLoop> works;
  ParallelLoop all;
  for (const auto& [producer, row_ops] : tasks) {
    if (producer ? pass.count(producer->result) == 0 : pass.rows.empty()) continue;
    if (producer && producer->run) return producer->run(pass, producer->result, row_ops);
    works.push_back(producer ? producer->plan_matmul(pass, producer->result, row_ops) : plan_row_ops(pass, row_ops));
    all.items += works.back().items, all.cost = all.cost + works.back().cost;
  }
  pass.pool.for_each(all.items, all.cost, [&](int item, int) {
    const ParallelLoop* work = works.data();
    for (; item >= work->items; work++) item -= work->items;
    work->run(item);
  });
}

}  // namespace forecheck
