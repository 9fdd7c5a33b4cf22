#pragma once

namespace gradplan::run {

/// From now on the signals that a user or a file can cause end the program with a message and status 1.
void install_signal_handlers();

/// From now on SIGINT, SIGTERM and SIGHUP only make stop_requested() true: there is work to save.
void defer_stop_signals();
bool stop_requested();

}  // namespace gradplan::run
