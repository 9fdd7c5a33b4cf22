#include "simulator/driver/flaws.h"

#include "simulator/driver/driver.h"

namespace gradplan::simulator {

void enqueue_library_work(Context& context, CUstream stream, Stream::Work work, Footprint footprint) {
  const Flaw flaw = Settings::current().flaw;
  if (flaw == Flaw::fails || (flaw == Flaw::uncapturable && context.capture_of(stream)))
    throw Refusal(CUDA_ERROR_NOT_SUPPORTED);
  if (flaw == Flaw::crashes) work = [] { fault(FaultKind::out_of_bounds, "the library was set to crash"); };
  if (flaw != Flaw::idle) context.enqueue(stream, std::move(work), std::move(footprint));
}

}  // namespace gradplan::simulator
