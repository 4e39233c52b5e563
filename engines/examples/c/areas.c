/* areas MODEL HEIGHT WIDTH < FRAME.nv12
 * Prints the number of pixels and the mean confidence of each class in a raw NV12 frame. */
#include <pidnet/pidnet.h>
#include <stdio.h>
#include <stdlib.h>

static void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(2);
}

int main(int count, char** words) {
  if (count != 4) fail("usage: areas MODEL HEIGHT WIDTH < FRAME.nv12");
  pidnet_image image = {.height = atoi(words[2]), .width = atoi(words[3]), .format = PIDNET_NV12};
  const size_t pixels = (size_t)image.height * (size_t)image.width, bytes = pixels * 3 / 2;
  uint8_t *frame = malloc(bytes), *mask = malloc(pixels);
  float* confidence = calloc(pixels, sizeof *confidence);
  if (!frame || !mask || !confidence || fread(frame, 1, bytes, stdin) != bytes) fail("cannot read the frame");
  image.data = frame;

  pidnet_segmenter* segmenter = pidnet_open(words[1], NULL);
  if (!segmenter || pidnet_predict(segmenter, &image, mask, confidence, pixels) != PIDNET_OK)
    fail(pidnet_last_error());

  size_t areas[256] = {0};
  double sums[256] = {0};
  for (size_t n = 0; n < pixels; ++n) ++areas[mask[n]], sums[mask[n]] += confidence[n];
  for (int id = 0; id < pidnet_class_count(segmenter); ++id)
    if (areas[id]) printf("%s %zu %.4f\n", pidnet_class_name(segmenter, id), areas[id], sums[id] / areas[id]);

  pidnet_close(segmenter);
  free(frame), free(mask), free(confidence);
  return 0;
}
