#include "runtime/disk_table.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>
#include <system_error>

#include "runtime/support.h"

namespace forecheck {
namespace {

// Any 64 KiB of zeros, which is the shortest hole that loading looks for, holds an aligned block of this size.
constexpr int64_t kHoleBytes = 32 << 10;
// With these limits, no row's offset overflows.
constexpr int64_t kMaxRows = int64_t(1) << 38, kMaxOffset = int64_t(1) << 60;

ReadError failed_read(const std::string& path) {
  return ReadError("Cannot read " + path + ": " + std::generic_category().message(errno) + ".");
}

// Returns false if the file ends first.
bool read_at(int descriptor, const std::string& path, int64_t offset, std::vector<std::byte>& bytes) {
  for (size_t filled = 0; filled < bytes.size();) {
    const ssize_t count = pread(descriptor, bytes.data() + filled, bytes.size() - filled, offset + filled);
    if (count < 0 && errno != EINTR) throw failed_read(path);
    if (count == 0) return false;
    filled += std::max<ssize_t>(count, 0);
  }
  return true;
}

bool is_zero(const std::vector<std::byte>& bytes) {
  return std::all_of(bytes.begin(), bytes.end(), [](std::byte each) { return each == std::byte{}; });
}

// Whether the aligned block before or after `offset` is all zeros.
bool is_near_hole(int descriptor, const std::string& path, int64_t offset) {
  std::vector<std::byte> block(kHoleBytes);
  const int64_t own = offset - offset % kHoleBytes;
  for (int64_t start = std::max<int64_t>(0, own - kHoleBytes); start <= own + kHoleBytes; start += kHoleBytes)
    if (read_at(descriptor, path, start, block) && is_zero(block)) return true;
  return false;
}

}  // namespace

DiskTable::DiskTable(std::shared_ptr<Matrix> decoder, std::string format, size_t row_bytes)
    : decoder_(std::move(decoder)), format_(std::move(format)), row_bytes_(row_bytes) {
  require(decoder_ && !decoder_->cache() && row_bytes > 0 && row_bytes <= kMaxSize,
          "a table on disk needs a matrix in memory, and rows of 1 to 2^24 bytes");
}

DiskTable::~DiskTable() {
  for (const File& file : files_) close(file.descriptor);
}

DiskTable::Version DiskTable::version_of(int descriptor) {
  struct stat status;
  if (fstat(descriptor, &status) != 0) return {-1, 0};
#ifdef __APPLE__
  const timespec modified = status.st_mtimespec;
#else
  const timespec modified = status.st_mtim;
#endif
  return {status.st_size, int64_t(uint64_t(modified.tv_sec) * 1000000000 + modified.tv_nsec)};
}

int DiskTable::add_file(int descriptor, std::string path) {
  const int own = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (own < 0) throw failed_read(path);
  files_.push_back({own, std::move(path), version_of(own)});
#ifdef POSIX_FADV_RANDOM
  posix_fadvise(own, 0, 0, POSIX_FADV_RANDOM);
#endif
  return int(files_.size()) - 1;
}

void DiskTable::add_rows(int file, int64_t offset, int64_t count) {
  require(file >= 0 && size_t(file) < files_.size() && offset >= 0 && offset <= kMaxOffset && count > 0 &&
              count <= kMaxRows - rows_,
          "a table has at most 2^38 rows, which must lie in its files");
  shards_.push_back({file, rows_, offset});
  rows_ += count;
}

std::pair<int, int64_t> DiskTable::locate(int64_t row) const {
  const Shard& shard = std::partition_point(shards_.begin(), shards_.end(),
                                            [&](const Shard& each) { return each.first_row <= row; })[-1];
  return {shard.file, shard.offset + (row - shard.first_row) * int64_t(row_bytes_)};
}

void DiskTable::read_row(const File& file, int64_t offset, std::vector<std::byte>& stored, float* out) const {
  const auto damaged = [&](const char* fault) {
    return ReadError("The embedding table in " + file.path + " " + fault + " at offset " + std::to_string(offset) +
                     ". The file is damaged or unfinished: download or copy it again.");
  };
  if (!read_at(file.descriptor, file.path, offset, stored)) throw damaged("is cut short");
  if (is_zero(stored) && is_near_hole(file.descriptor, file.path, offset)) throw damaged("has a long run of zeros");
  if (!decoder_->fill(0, 1, row_bytes_, stored.data(), format_)) throw damaged("holds NaN or infinity");
  decoder_->read_row(0, out);
}

void DiskTable::read(const std::vector<int64_t>& listed, float* out) const {
  std::set<int> used;
  for (int64_t row : listed) {
    [[maybe_unused]] const auto [file, offset] = locate(row);
    used.insert(file);
#ifdef POSIX_FADV_WILLNEED
    // The disk gets all the requests before any is waited for.
    posix_fadvise(files_[file].descriptor, offset, row_bytes_, POSIX_FADV_WILLNEED);
#endif
  }
  const auto require_unchanged = [&] {
    for (int file : used)
      if (version_of(files_[file].descriptor) != files_[file].version)
        throw ReadError(files_[file].path +
                        " changed while it was being read. Load the model again once nothing is writing to it.");
  };
  std::vector<std::byte> stored(row_bytes_);
  std::vector<float> padded(round_up(columns(), kRowPadding));
  try {
    for (int64_t row : listed) {
      const auto [file, offset] = locate(row);
      read_row(files_[file], offset, stored, padded.data());
      out = std::copy_n(padded.data(), columns(), out);
    }
  } catch (const ReadError&) {
    require_unchanged();  // A file that is being rewritten also looks damaged.
    throw;
  }
  require_unchanged();
}

}  // namespace forecheck
