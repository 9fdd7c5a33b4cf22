#pragma once

#include <map>
#include <string>

#include "ir/interpreter.h"
#include "runtime/embedded_runner.h"
#include "support/pages.h"

namespace gradplan::test {

using HostTensors = std::map<std::string, io::HostTensor>;

io::HostTensor to_host(const ir::Tensor& tensor);
ir::Tensor from_host(const io::HostTensor& host);

/// An embedded runner with every tensor on the host. A late one is null until a call goes past its pause.
class HostRun {
 public:
  /// `text` is the program that `plan` was compiled from.
  HostRun(const std::string& text, std::shared_ptr<const plan::Plan> plan,
          const runtime::Options& options = {});

  /// Sets inputs or state.
  void set(const ir::NamedTensors& given);
  /// Throws DataError.
  void run(int from_pause, int to_pause);

  HostTensors tensors;  ///< State, inputs and outputs, which therefore need different names.

 private:
  std::shared_ptr<const plan::Plan> plan_;
  int threads_;
  std::vector<std::string> names_;
  std::map<std::string, int64_t> arrivals_;
  std::unique_ptr<runtime::EmbeddedRunner> runner_;
  Pages block_;
  std::map<size_t, std::shared_ptr<std::byte>>
      pinned_;  ///< By slot, for state that the plan keeps on the host.
};

}  // namespace gradplan::test
