// The C interface, over the C++ one. No exception leaves it.
#include "pidnet/pidnet.h"
#include "pidnet/segmenter.hpp"

struct pidnet_segmenter {
  pidnet::Segmenter segmenter;
};

namespace {

thread_local std::string last_error;

template <typename T, typename Action>
T guarded(T failure, Action action) noexcept {
  try {
    return action();
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return failure;
}

template <typename T>
T& required(T* pointer, const char* name) {
  if (!pointer) throw pidnet::Error(std::string("the ") + name + " is a null pointer");
  return *pointer;
}

pidnet::Image converted(const pidnet_image* pointer, std::size_t pixels) {
  const pidnet_image& from = required(pointer, "image");
  const auto bytes = [](const void* data) { return static_cast<const std::uint8_t*>(data); };
  const pidnet::Image image{bytes(from.data), from.height, from.width, from.stride,
                            pidnet::Order(from.format), pidnet::Matrix(from.matrix), from.full_range != 0,
                            from.bits, {from.roi_x, from.roi_y, from.roi_width, from.roi_height},
                            {bytes(from.chroma[0]), bytes(from.chroma[1])}};
  const auto needed = from.roi_width ? 1LL * from.roi_height * from.roi_width : 1LL * from.height * from.width;
  if (needed > 0 && std::size_t(needed) > pixels)
    throw pidnet::Error("the mask has room for " + std::to_string(pixels) + " pixels, and needs " +
                        std::to_string(needed));
  return image;
}

std::size_t checked_id(const pidnet_segmenter* model, int id) {
  if (id < 0 || std::size_t(id) >= required(model, "segmenter").segmenter.classes().size())
    throw pidnet::Error("the model has no class " + std::to_string(id));
  return std::size_t(id);
}

}  // namespace

const char* pidnet_last_error(void) { return last_error.c_str(); }

pidnet_segmenter* pidnet_open(const char* path, const pidnet_options* options) {
  return guarded<pidnet_segmenter*>(nullptr, [&] {
    const pidnet_options given = options ? *options : pidnet_options{};
    const pidnet::Options converted{given.threads, given.device, given.precision ? given.precision : "",
                                    given.tile != 0, given.height, given.width, given.original_size != 0};
    return new pidnet_segmenter{pidnet::Segmenter(&required(path, "path"), converted)};
  });
}

void pidnet_close(pidnet_segmenter* model) { delete model; }

int pidnet_predict(pidnet_segmenter* model, const pidnet_image* image, uint8_t* mask, float* confidence,
                   size_t pixels) {
  return guarded(PIDNET_ERROR, [&] {
    required(model, "segmenter").segmenter.predict(converted(image, pixels), mask, confidence);
    return PIDNET_OK;
  });
}

int pidnet_predict_on_device(pidnet_segmenter* model, const pidnet_image* image, uint8_t* mask,
                             size_t pixels, void* stream) {
  return guarded(PIDNET_ERROR, [&] {
    required(model, "segmenter").segmenter.predict_on_device(converted(image, pixels), mask, stream);
    return PIDNET_OK;
  });
}

int pidnet_class_count(const pidnet_segmenter* model) {
  return guarded(0, [&] { return int(required(model, "segmenter").segmenter.classes().size()); });
}

const char* pidnet_class_name(const pidnet_segmenter* model, int id) {
  return guarded<const char*>(nullptr, [&] {
    return required(model, "segmenter").segmenter.classes()[checked_id(model, id)].c_str();
  });
}

const uint8_t* pidnet_class_colour(const pidnet_segmenter* model, int id) {
  return guarded<const uint8_t*>(nullptr, [&] {
    return required(model, "segmenter").segmenter.palette()[checked_id(model, id)].data();
  });
}

const char* pidnet_backend(const pidnet_segmenter* model) {
  return guarded<const char*>(nullptr, [&] { return required(model, "segmenter").segmenter.backend().c_str(); });
}

const char* pidnet_precision(const pidnet_segmenter* model) {
  return guarded<const char*>(nullptr, [&] { return required(model, "segmenter").segmenter.precision().c_str(); });
}
