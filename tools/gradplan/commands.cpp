#include "tools/gradplan/commands.h"

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "driver/driver.h"
#include "ir/regions.h"
#include "ir/text/text.h"
#include "passes/pipeline.h"
#include "plan/plan_file.h"
#include "plan/report/report.h"
#include "support/compile_monitor.h"
#include "support/file.h"
#include "support/units.h"

namespace gradplan::commands {
namespace {

/// A plan is made to be shipped, and its author's folders are nobody else's business.
void forget_folders(ir::Module& module) {
  for (const auto& function : module.functions) {
    for (ir::Op* op : ir::all_ops(function->body))
      op->location.file = std::filesystem::path(op->location.file).filename();
  }
}

ir::Module read(const Model& model, const frontend::SizeOverrides& sizes) {
  std::string name = model.path;
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  user_check(!name.ends_with(".gplan"),
             "'{}' is a compiled plan; a model is a .json description or .gpir text IR", model.path);
  const bool is_ir = name.ends_with(".gpir");
  user_check(!is_ir || sizes.empty(), "--size applies to a description; the shapes in '{}' are already fixed",
             model.path);
  const Activity activity("frontend");
  const SharedBytes file = map_file(model.path);
  ir::Module module =
      is_ir ? ir::parse(file.text(), model.path) : frontend::read_description(file.text(), model.path, sizes);
  forget_folders(module);
  return module;
}

driver::RangedModule load(const Model& model, const passes::Settings& settings) {
  if (model.ranges.empty()) return {read(model, model.sizes), {}, settings};
  const auto build = [&](const ir::Ints& values) {
    frontend::SizeOverrides sizes = model.sizes;
    for (size_t i = 0; i < values.size(); ++i) sizes.push_back({model.ranges[i].name, {values[i]}});
    return read(model, sizes);
  };
  return driver::RangedModule::sampled(build, model.ranges, settings);
}

}  // namespace

void compile(const Model& model, const std::string& plan_path, bool times_passes) {
  user_check(!is_same_file(model.path, plan_path), "the plan would overwrite its model, '{}'", model.path);
  check_writable(plan_path);
  CompileMonitor monitor;
  const CompileMonitor::Attachment attachment(monitor);
  const driver::Compiler compiler(model.options, driver::user_cache());
  driver::RangedModule ranged = load(model, compiler.settings());
  plan::Plan plan = compiler.compile(std::move(ranged.module));
  ranged.declare_ranges(plan);
  driver::prepare_to_save(plan);
  plan::save(plan, plan_path);
  if (times_passes) write_standard_output(monitor.timings());
}

void dump(const Model& model, const std::string& after, const std::string& form) {
  const driver::Compiler compiler(model.options);
  ir::Module module = load(model, compiler.settings()).module;
  if (after.empty() || after == passes::pipeline().back().name) {
    module = compiler.optimize(std::move(module));
  } else if (after != kFrontend) {
    passes::run_through(after, module, compiler.settings());
  }
  if (form == "ir" || form == "dot") {
    write_standard_output(form == "ir" ? ir::print(module) : ir::print_graphviz(module));
    return;
  }
  using enum codegen::Listing;
  write_standard_output(compiler.listing(module, form == "kernels" ? kernels
                                                 : form == "llvm"  ? llvm
                                                                   : assembly));
}

void inspect(const std::string& plan_path, bool as_json, const std::optional<std::string>& page_path) {
  const plan::Plan plan = plan::load(plan_path);
  if (page_path) {
    user_check(!is_same_file(plan_path, *page_path), "the page would overwrite its plan, '{}'", plan_path);
    const std::string page = plan::report_html(plan, plan_path.substr(plan_path.rfind('/') + 1));
    write_file_atomically(*page_path, std::as_bytes(std::span(page)));
  }
  if (as_json || !page_path)
    write_standard_output(as_json ? plan::report_json(plan) : plan::report_text(plan));
}

void print_ptx(const std::string& plan_path) {
  const plan::Plan plan = plan::load(plan_path);
  user_check(plan.target == plan::Target::cuda, "'{}' is a plan for the CPU, so it has no PTX", plan_path);
  write_standard_output(std::string(reinterpret_cast<const char*>(plan.code.data()), plan.code.size()));
}

void verify(const std::string& plan_path) {
  const plan::Plan plan = plan::load(plan_path);  // Every load verifies.
  std::string text;
  for (const plan::Entry& entry : plan.entries) {
    for (const plan::Variant& variant : entry.variants) {
      text += fmt::format("entry {}: verified {} on {}\n", plan::title_of(entry, variant),
                          counted(std::ssize(variant.launches), "kernel"),
                          counted(std::ssize(variant.buffers), "buffer"));
    }
  }
  write_standard_output(text);
}

}  // namespace gradplan::commands
