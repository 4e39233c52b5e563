// Reading and hashing files.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace pidnet {

// Returns the whole of a file that is neither empty nor larger than any model.
std::string read_file(const std::filesystem::path& path);

// In lower-case hexadecimal.
std::string sha256(std::string_view data);

}  // namespace pidnet
