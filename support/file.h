#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/shared_bytes.h"

namespace gradplan {

/// The longest that a file may be if it cannot be mapped: half of this machine's memory. A refusal is better
/// than being killed for want of memory.
size_t max_held_bytes();

/// Maps a regular file, and reads anything else (such as a pipe) to its end. Throws UserError.
SharedBytes map_file(const std::string& path);

/// Replaces the file with the pieces, joined. The path holds the old contents or all of the new ones at every
/// moment, through a crash or a full disk too. Devices and pipes are written in place. Throws UserError.
void write_file_atomically(const std::string& path, std::span<const std::span<const std::byte>> pieces);
void write_file_atomically(const std::string& path, std::span<const std::byte> contents);
/// The same, for contents that are never in memory all at once.
void write_file_atomically(const std::string& path, const std::function<void(const ByteSink&)>& produce);

/// Throws UserError if the text cannot be written. A reader that has gone away is no error.
void write_standard_output(std::string_view text);

/// Throws the error that writing `path` would meet, if it can be seen now. Leaves nothing behind.
void check_writable(const std::string& path);

/// Whether writing one path would replace the other's file. Neither needs to exist.
bool is_same_file(const std::string& a, const std::string& b);

}  // namespace gradplan
