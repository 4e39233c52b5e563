/* Semantic segmentation from C, and from any language that binds C. docs/embed.md is the manual.
 * Fields mean what they do in segmenter.hpp. Start each struct as zeros, which are the defaults. */
#ifndef PIDNET_H
#define PIDNET_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { PIDNET_OK = 0, PIDNET_ERROR = 1 };
enum { PIDNET_RGB = 0, PIDNET_BGR = 1, PIDNET_NV12 = 2, PIDNET_YUYV = 3, PIDNET_I420 = 4 };
enum { PIDNET_BT601 = 0, PIDNET_BT709 = 1, PIDNET_BT2020 = 2 };

/* A loaded model. Threads may share one: their calls take turns. */
typedef struct pidnet_segmenter pidnet_segmenter;

typedef struct pidnet_options {
  int32_t threads;
  int32_t device;
  const char* precision; /* may be null */
  int32_t tile;
  int32_t height, width;
  int32_t original_size;
} pidnet_options;

typedef struct pidnet_image {
  const void* data;
  int32_t height, width;
  size_t stride;
  int32_t format; /* PIDNET_RGB and so on */
  int32_t matrix; /* PIDNET_BT601 and so on */
  int32_t full_range;
  int32_t bits;
  int32_t roi_x, roi_y, roi_width, roi_height;
  const void* chroma[2];
} pidnet_image;

/* Why this thread's last call failed, in UTF-8. It is valid until this thread's next failure. */
const char* pidnet_last_error(void);

/* Opens a TensorRT plan, a CPU engine or an ONNX file. `options` may be null. Returns null on failure. */
pidnet_segmenter* pidnet_open(const char* path, const pidnet_options* options);

/* Frees a segmenter that no thread is using. Null is ignored. */
void pidnet_close(pidnet_segmenter* segmenter);

/* Writes a class id for each pixel of the image or its region to `mask`, and unless it is null, each
 * one's probability to `confidence`. Both must have room for `pixels` values. Returns PIDNET_OK or
 * PIDNET_ERROR. */
int pidnet_predict(pidnet_segmenter* segmenter, const pidnet_image* image, uint8_t* mask,
                   float* confidence, size_t pixels);

/* The same with the image and the mask on a plan's GPU, after the work on a `cudaStream_t`. */
int pidnet_predict_on_device(pidnet_segmenter* segmenter, const pidnet_image* image, uint8_t* mask,
                             size_t pixels, void* stream);

/* These give 0 or null on failure. What they point to lasts as long as the segmenter. */
int pidnet_class_count(const pidnet_segmenter* segmenter);
const char* pidnet_class_name(const pidnet_segmenter* segmenter, int id);
const uint8_t* pidnet_class_colour(const pidnet_segmenter* segmenter, int id); /* R, G and B */
const char* pidnet_backend(const pidnet_segmenter* segmenter);
const char* pidnet_precision(const pidnet_segmenter* segmenter);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
