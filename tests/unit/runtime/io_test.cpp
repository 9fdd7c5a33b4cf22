#include <sys/resource.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <limits>

#include "runtime/io/formats.h"
#include "tests/unit/runtime/hand_made.h"

namespace gradplan::test {
namespace {

using namespace std::string_literals;
using io::HostTensor;

template <class T>
std::string bytes_of(std::initializer_list<T> values) {
  return {reinterpret_cast<const char*>(values.begin()), values.size() * sizeof(T)};
}

std::string npy(const std::string& descr, const std::string& shape, const std::string& data,
                const std::string& fortran_order = "False") {
  const std::string header =
      fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}  \n", descr, fortran_order, shape);
  return "\x93NUMPY\1\0"s + bytes_of({static_cast<uint16_t>(header.size())}) + header + data;
}

std::string safetensors(const std::string& header, const std::string& data) {
  return bytes_of<uint64_t>({header.size()}) + header + data;
}

/// u8[2,2] holding 1 to 4, and what gzip makes of it.
const std::string kIdx = "\0\0\x08\2\0\0\0\2\0\0\0\2\1\2\3\4"s;
const std::string kGzippedIdx =
    "\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\x63\x60\xe0\x60\x62\x60\x60"
    "\x00\x63\x46\x26\x66\x16\x00\x1f\xbf\xf0\x7c\x10\x00\x00\x00"s;

class Io : public testing::Test {
 protected:
  io::TensorFile open(const std::string& contents) const {
    return io::read_tensor_file(folder_.write("f", contents));
  }
  HostTensor read(const std::string& contents, DType dtype = DType::f64) const {
    return open(contents).select("x").read(dtype);
  }
  std::string refusal(const std::string& contents, DType dtype = DType::f64) const {
    return error_of([&] { open(contents).select("x").check_converts(dtype); });
  }

  TemporaryFolder folder_;
};

TEST_F(Io, ReadsNpyOfAnyByteAndMemoryOrder) {
  EXPECT_EQ(read(npy("<f4", "(2,)", bytes_of({1.5F, -2.0F}))).values(), (Values{1.5, -2}));
  EXPECT_EQ(read(npy(">i2", "(2,)", "\1\2\xff\xfe")).values(), (Values{258, -2}));
  EXPECT_EQ(read(npy("|u1", "(2, 3)", "\1\4\2\5\3\6", "True")).values(), (Values{1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(read(npy("|b1", "(2L,)", "\0\7"s), DType::boolean).values(), (Values{0, 1}));
  EXPECT_EQ(read(npy("|i1", "()", "\xff")).type.shape, Shape{});
  EXPECT_EQ(read(npy("<f4", "(0, 3)", "")).type.shape, (Shape{0, 3}));
}

TEST_F(Io, ReadsLaterNpyVersions) {
  const std::string header = R"({"shape":(1,),"fortran_order":False,"descr":"u1"})";
  const std::string rest = bytes_of({static_cast<uint32_t>(header.size())}) + header + "\7";
  EXPECT_EQ(read("\x93NUMPY\2\0"s + rest).value(0), 7);
  EXPECT_EQ(read("\x93NUMPY\3\0"s + rest).value(0), 7);
}

TEST_F(Io, ReadsIdxPlainOrGzipped) {
  const HostTensor expected = HostTensor::from_values({DType::u8, {2, 2}}, {{1, 2, 3, 4}});
  EXPECT_TRUE(read(kIdx, DType::u8) == expected);
  EXPECT_TRUE(read(kGzippedIdx, DType::u8) == expected);
  EXPECT_EQ(read("\0\0\x0d\1\0\0\0\1\x3f\xc0\0\0"s).value(0), 1.5);
  EXPECT_EQ(read("\0\0\x08\1\0\0\0\1{"s).value(0), '{');  // Where a safetensors header would start.
}

TEST_F(Io, WidensHalfAndBfloat) {
  const double infinity = std::numeric_limits<double>::infinity();
  EXPECT_EQ(
      read(npy("<f2", "(4,)", bytes_of<uint16_t>({0xc100, 0x0001, 0x7bff, 0x7c00})), DType::f32).values(),
      (Values{-2.5, 0x1p-24, 65504, infinity}));
  EXPECT_EQ(
      read(safetensors(R"({"w":{"dtype":"BF16","shape":[],"data_offsets":[0,2]}})", "\xc0\x3f")).value(0),
      1.5);
}

TEST_F(Io, RoundsToTheNearestEvenBfloat) {
  const HostTensor tensor =
      HostTensor::from_values({DType::bf16, {3}}, {{1 + 0x1p-8, 1 + 0x3p-8, std::nan("")}});
  EXPECT_EQ(tensor.value(0), 1);
  EXPECT_EQ(tensor.value(1), 1 + 0x1p-6);
  EXPECT_TRUE(std::isnan(tensor.value(2)));
}

TEST_F(Io, NeverChangesAnInteger) {
  const auto integers = [](int64_t last) { return npy("<i8", "(1, 2)", bytes_of<int64_t>({1, last})); };
  const auto reals = [](double last) { return npy("<f8", "(2,)", bytes_of({1.0, last})); };
  EXPECT_EQ(read(integers(255), DType::u8).value(1), 255);
  EXPECT_EQ(read(reals(-0x1p31), DType::i32).value(1), -0x1p31);
  EXPECT_TRUE(mentions(refusal(integers(256), DType::u8), "holds 256 at [0,1], which u8 cannot represent"));
  EXPECT_TRUE(mentions(refusal(integers(-1), DType::u8), "holds -1"));
  EXPECT_TRUE(mentions(refusal(integers(2), DType::boolean), "holds 2"));
  EXPECT_TRUE(mentions(refusal(integers(16777217), DType::f32), "holds 16777217"));
  EXPECT_TRUE(mentions(refusal(integers(INT64_MAX), DType::f64), "holds 9223372036854775807"));
  EXPECT_TRUE(
      mentions(refusal(npy("<u8", "()", std::string(8, '\xff')), DType::i64), "18446744073709551615"));
  EXPECT_TRUE(mentions(refusal(npy("|i1", "()", "\xff"), DType::u8), "holds -1"));
  EXPECT_TRUE(mentions(refusal(reals(0.5), DType::i64), "holds 0.5"));
  EXPECT_TRUE(mentions(refusal(reals(0x1p63), DType::i64), "i64 cannot represent"));
  EXPECT_TRUE(mentions(refusal(reals(std::nan("")), DType::i32), "holds nan"));
  EXPECT_TRUE(mentions(refusal(reals(1e300), DType::f32), "holds 1e+300"));
}

TEST_F(Io, SafetensorsRoundTripWithEveryTensorAligned) {
  const std::map<std::string, HostTensor> tensors{
      {"a \"flag\"", HostTensor::from_values({DType::boolean, {3}}, {{1, 0, 1}})},
      {"bias", HostTensor::from_values({DType::f32, {}}, {{0.25}})},
      {"count", HostTensor::from_values({DType::i64, {1, 2}}, {{-1, 9}})}};
  const io::Metadata metadata{{"note", "line\nbreak"}};
  io::write_safetensors(folder_.path() + "/s", tensors, metadata);
  const io::TensorFile file = io::read_tensor_file(folder_.path() + "/s");
  EXPECT_EQ(file.metadata, metadata);
  for (const auto& [name, tensor] : tensors) {
    const io::StoredTensor& stored = file.select(name);
    EXPECT_TRUE(stored.read(tensor.type.dtype) == tensor) << name;
    EXPECT_EQ(reinterpret_cast<uintptr_t>(stored.data.view.data()) % stored.encoding.bytes, 0) << name;
  }
  EXPECT_TRUE(mentions(error_of([&] { file.select("bais"); }), "did you mean 'bias'"));
}

TEST_F(Io, RefusesEveryTruncationAndSurvivesEveryDamagedByte) {
  for (const std::string& contents :
       {kIdx, kGzippedIdx, npy("<i2", "(2, 1)", "abcd", "True"),
        safetensors(R"({"__metadata__":{"k":"v"},"x":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})",
                    "ab")}) {
    for (size_t place = 0; place < contents.size(); ++place) {
      EXPECT_THROW(open(contents.substr(0, place)), UserError) << place;
      for (const char wrong : {'\0', '9', '-', '[', '\xff'}) {
        EXPECT_NO_THROW(error_of([&] { read(std::string(contents).replace(place, 1, 1, wrong)); })) << place;
      }
    }
  }
}

TEST_F(Io, NamesWhatItCannotRead) {
  EXPECT_TRUE(mentions(refusal("1,2,3\n"), "is not a .npy, safetensors or IDX file"));
  EXPECT_TRUE(mentions(refusal("PK\5\6" + std::string(18, '\0')), "torch.save"));
  EXPECT_TRUE(mentions(refusal(npy("<U5", "(0,)", "")), "dtype '<U5'"));
  EXPECT_TRUE(mentions(refusal(npy("<f4", "(1,)", "12345")), "longer than its header says"));
  EXPECT_TRUE(mentions(refusal(npy("<f4", "(4294967296, 4294967296)", "")), "its shape is"));
  EXPECT_TRUE(mentions(refusal(safetensors(R"({"x":{"dtype":"F8_E4M3"}})", "")), "dtype F8_E4M3"));
}

TEST_F(Io, RefusesWhatIsBeyondItsLimits) {
  const std::string brackets(100, '[');
  EXPECT_TRUE(mentions(refusal(safetensors(R"({"x":)" + brackets, "")), "nests more than 64 deep"));
  EXPECT_EQ(open(safetensors(R"({"__metadata__":{"\"":")" + brackets + R"("}})", "")).metadata.at("\""),
            brackets);
  std::string ones;
  for (int axis = 0; axis < 65; ++axis) ones += "1,";
  EXPECT_TRUE(mentions(refusal(npy("|u1", "(" + ones + ")", "1")), "65 axes"));

  const SharedBytes packed{std::as_bytes(std::span(kGzippedIdx))};
  EXPECT_EQ(io::decompress_gzip("f", packed, kIdx.size()).text(), kIdx);
  EXPECT_TRUE(mentions(error_of([&] { io::decompress_gzip("f", packed, kIdx.size() - 1); }), "gunzip it"));
}

TEST_F(Io, AFailedWriteKeepsTheOldFile) {
  const std::string path = folder_.write("state", kIdx);
  rlimit original{};
  getrlimit(RLIMIT_FSIZE, &original);
  const rlimit small{100, original.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const std::string message =
      error_of([&] { io::write_safetensors(path, {{"w", HostTensor::zeros({DType::f32, {100}})}}); });
  setrlimit(RLIMIT_FSIZE, &original);
  EXPECT_TRUE(mentions(message, "File too large"));
  EXPECT_EQ(io::read_tensor_file(path).select("").shape, (Shape{2, 2}));
  EXPECT_EQ(folder_.list(), std::vector<std::string>{"state"});
}

TEST_F(Io, WritesThroughALink) {
  const std::string target = folder_.write("target", "old");
  const std::string link = folder_.path() + "/link";
  ASSERT_EQ(symlink(target.c_str(), link.c_str()), 0);
  write_file_atomically(link, std::as_bytes(std::span(kIdx)));
  EXPECT_EQ(map_file(target).view.size(), kIdx.size());
  EXPECT_TRUE(is_same_file(link, target));
}

}  // namespace
}  // namespace gradplan::test
