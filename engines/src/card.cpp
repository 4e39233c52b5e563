#include "card.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace pidnet {
namespace {

// As in pidnet_deploy/artifacts/card.py and pidnet_deploy/core/limits.py.
constexpr int format_version = 2;
constexpr int max_side = 16384;
constexpr std::size_t max_pixels = std::size_t(1) << 26;
constexpr std::size_t max_classes = 256;
constexpr int max_output_stride = 256;

// Version 1 describes only PIDNet, so it has no need for these keys.
void migrate_from_version_1(nlohmann::json& json) {
  json["output_stride"] = 8;
  json["align_corners"] = true;
}

Card read(const nlohmann::json& json) {
  Card card;
  json.at("classes").get_to(card.classes);
  json.at("palette").get_to(card.palette);
  json.at("precision").get_to(card.precision);
  json.at("output").get_to(card.output);
  json.at("output_stride").get_to(card.output_stride);
  json.at("align_corners").get_to(card.align_corners);
  card.not_on_openvino = json.value("config", nlohmann::json::object()).value("not_on_openvino", false);
  if (const auto& size = json.at("size"); !size.is_null()) card.size = Size{size.at(0), size.at(1)};
  if (const auto size = json.value("trained_size", nlohmann::json()); !size.is_null())
    card.trained_size = Size{size.at(0), size.at(1)};
  if (const auto plan = json.value("plan", nlohmann::json()); !plan.is_null()) {
    const auto text = [&](const char* key) { return plan.at(key).get<std::string>(); };
    card.plan = Plan{text("sha256"),
                     text("module") + " " + text("version") + " for " + text("target"),
                     plan.at("minimum"), plan.at("maximum"), plan.at("usual")};
  }
  return card;
}

// As `as_binary` in pidnet_deploy/artifacts/classes.py.
void add_background(Card& card) {
  if (card.classes[0] == "0" || card.classes[0] == "background") card.classes[0] = "foreground";
  if (card.palette[0] == std::array<std::uint8_t, 3>{}) card.palette[0] = {128, 0, 0};
  card.classes.insert(card.classes.begin(), "background");
  card.palette.insert(card.palette.begin(), {0, 0, 0});
}

}  // namespace

Card parse_card(std::string_view text, const std::string& source) {
  const std::string subject = "the card of " + source;
  Card card;
  try {
    auto json = nlohmann::json::parse(text);
    const auto version = json.at("format_version").get<std::int64_t>();
    if (!json["format_version"].is_number_integer() || version < 1)
      throw Error(subject + " is damaged (no such format version); export the model again");
    if (version > format_version)
      throw Error(subject + " has format version " + std::to_string(version) +
                  ", and this release reads versions 1 to " + std::to_string(format_version) +
                  "; upgrade the library");
    if (version == 1) migrate_from_version_1(json);
    if (const auto& stride = json.at("output_stride");
        !stride.is_number_integer() || stride < 1 || stride > max_output_stride)
      throw Error(subject + " must have an output stride from 1 to " +
                  std::to_string(max_output_stride) + "; export the model again");
    card = read(json);
    if (json["palette"] != nlohmann::json(card.palette))
      throw Error(subject + " must have colours from 0 to 255; export the model again");
  } catch (const nlohmann::json::exception& error) {
    throw Error(subject + " is damaged (" + error.what() + "); export the model again");
  }
  const std::size_t count = card.classes.size();
  if (count < 1 || count > max_classes || card.palette.size() != count)
    throw Error(subject + " must have 1 to 256 classes, each with a colour; export the model again");
  card.outputs = int(count);
  if (count == 1) add_background(card);
  for (const auto& size : {card.size, card.trained_size})
    if (size) check_size(*size, "the size in " + subject);
  return card;
}

void check_size(Size size, const std::string& what) {
  if (size.height < 1 || size.width < 1)
    throw Error(what + " is " + size.text() + ": it has no pixels");
  if (std::max(size.height, size.width) > max_side || size.pixels() > max_pixels)
    throw Error(what + " is " + size.text() + "; the limit is " + std::to_string(max_side) +
                " pixels a side and " + std::to_string(max_pixels) + " in all");
}

}  // namespace pidnet
