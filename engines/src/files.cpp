#include "files.hpp"

#include <openssl/sha.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "pidnet/segmenter.hpp"

namespace pidnet {

std::string read_file(const std::filesystem::path& path) {
  std::error_code failure;
  const auto size = std::filesystem::file_size(path, failure);
  if (failure) throw Error("cannot read " + path.string() + ": " + failure.message());
  if (size == 0) throw Error(path.string() + " is empty");
  if (size >> 31) throw Error(path.string() + " is past the limit of 2 GiB");
  std::string data(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(data.data(), std::streamsize(size)))
    throw Error("cannot read " + path.string() + ": " + std::strerror(errno));
  return data;
}

std::string sha256(std::string_view data) {
  unsigned char digest[SHA256_DIGEST_LENGTH];
  SHA256(reinterpret_cast<const unsigned char*>(data.data()), data.size(), digest);
  std::string text;
  for (const unsigned char byte : digest)
    for (const int half : {byte >> 4, byte & 15}) text += "0123456789abcdef"[half];
  return text;
}

}  // namespace pidnet
