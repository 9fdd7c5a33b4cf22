#include <llvm/IR/IRBuilder.h>

#include <algorithm>

#include "codegen/cuda/emitters.h"
#include "codegen/cuda/machine.h"
#include "codegen/cuda/thread_map.h"
#include "codegen/kernel/scatter_sort.h"
#include "codegen/llvm/scatter_sort_emitter.h"

namespace gradplan::codegen::cuda {
namespace {

using llvm::Value;

/// One thread, or one warp.
class ThreadTeam : public Team {
 public:
  ThreadTeam(TileContext& context, const Stage& stage, int64_t size)
      : context_(context),
        builder_(context.builder),
        stage_(stage),
        size_(size),
        thread_(builder_.CreateZExt(thread_number(builder_), builder_.getInt64Ty())),
        lane_(digit_of(builder_, thread_, 1, size)) {}

  Value* lane() const { return lane_; }
  Value* number() const { return builder_.CreateUDiv(thread_, builder_.getInt64(size_)); }

  void sift(const Point& point, const Test& test, const Visit& visit) override {
    const int64_t axis = stage_.line()->term_axis;
    const int64_t terms = stage_.axes[axis].extent;
    emit_loop(builder_, builder_.getInt64(0), builder_.getInt64(terms), size_, [&](Value* first) {
      Value* own = builder_.CreateAdd(first, lane_);
      Value* last = builder_.getInt64(terms - 1);
      Point at = point;
      at[axis] = {builder_.CreateBinaryIntrinsic(llvm::Intrinsic::umin, own, last)};
      PointEmitter emitter(context_, stage_, std::move(at));
      Value* passed = test(emitter);
      if (size_ == 1) {
        emit_if(builder_, passed, [&] { visit(first); });
        return;
      }
      passed = builder_.CreateAnd(passed, builder_.CreateICmpULE(own, last));
      for_each_bit(builder_, ballot(builder_, passed), first, visit);
    });
  }

  void lead(const std::function<void()>& body) override {
    emit_if(builder_, builder_.CreateIsNull(lane_), body);
  }
  Value* agree(Value* value) override { return size_ == 1 ? value : from_first_lane(builder_, value); }

 private:
  TileContext& context_;
  llvm::IRBuilderBase& builder_;
  const Stage& stage_;
  int64_t size_;
  Value* thread_;
  Value* lane_;
};

}  // namespace

void emit_scatter_or_sort(TileContext& context, const Block& block, const Stage& stage,
                          const ir::Ints& extents) {
  llvm::IRBuilderBase& builder = context.builder;
  const int64_t size = takes_a_warp(stage) ? kWarpThreads : 1;
  const int64_t teams = block.threads / size;
  ThreadTeam team(context, stage, size);
  const std::vector<Loop> loops = stage_loops(context.program, stage, extents_across_lines(stage, extents));
  Point point(stage.axes.size());
  if (!stage.is<Scatter>()) {
    share_out(builder, loops, point, team.number(), teams, [&] { emit_sort(context, stage, team, point); });
    return;
  }

  // A warp's lanes update the elements that share a destination. Spare warps divide the line among them.
  const auto& scatter = std::get<Scatter>(stage.kind);
  std::vector<Loop> lines;
  std::vector<Loop> row;
  for (const Loop& loop : loops)
    (depends_on_axis(scatter.destination, loop.axis) ? lines : row).push_back(loop);
  const int64_t owned = extents[scatter.line.line_axis];
  const int64_t shares = std::clamp<int64_t>(teams / points_in(lines), 1, owned);
  Value* share = builder.CreateURem(team.number(), builder.getInt64(shares));
  const auto update_row = [&] {
    share_out(builder, row, point, team.lane(), size, [&] { emit_update(context, stage, point); });
  };
  share_out(builder, lines, point, builder.CreateUDiv(team.number(), builder.getInt64(shares)),
            teams / shares,
            [&] { for_each_owned_term(context, stage, team, point, owned, update_row, shares, share); });
}

}  // namespace gradplan::codegen::cuda
