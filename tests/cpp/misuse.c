/* misuse MODEL: each mistake in a C program gives an error, and no crash. */
#include <assert.h>
#include <pidnet/pidnet.h>
#include <string.h>

#define FAILS(condition, words) assert((condition) && strstr(pidnet_last_error(), words))

int main(int count, char** text) {
  const pidnet_options sized = {.height = 8, .width = 8};
  FAILS(!pidnet_open(NULL, NULL), "null");
  FAILS(!pidnet_open("absent.cpu", NULL), "No such file");
  FAILS(!pidnet_open(text[count - 1], &sized), "is fixed at");
  pidnet_segmenter* segmenter = pidnet_open(text[count - 1], NULL);
  uint8_t pixels[48] = {0}, mask[16];
  pidnet_image image = {.data = pixels, .height = 4, .width = 4};
  assert(pidnet_predict(segmenter, &image, mask, NULL, 16) == PIDNET_OK);
  FAILS(pidnet_predict(segmenter, &image, mask, NULL, 15), "room for 15");
  FAILS(pidnet_predict(NULL, &image, mask, NULL, 16), "segmenter is a null");
  FAILS(pidnet_predict(segmenter, NULL, mask, NULL, 16), "image is a null");
  FAILS(pidnet_predict(segmenter, &image, NULL, NULL, 16), "mask is a null");
  FAILS(pidnet_predict_on_device(segmenter, &image, mask, 16, NULL), "host memory");
  image.format = 9;
  FAILS(pidnet_predict(segmenter, &image, mask, NULL, 16), "no pixel format 9");
  image.format = PIDNET_NV12, image.matrix = -1;
  FAILS(pidnet_predict(segmenter, &image, mask, NULL, 16), "no colour matrix");
  image.matrix = PIDNET_BT709, image.height = 3;
  FAILS(pidnet_predict(segmenter, &image, mask, NULL, 16), "even sides");
  image.height = 4, image.roi_x = 3, image.roi_width = image.roi_height = 2;
  FAILS(pidnet_predict(segmenter, &image, mask, NULL, 16), "outside the image");
  image.roi_x = 2, image.chroma[0] = pixels + 40;
  assert(pidnet_predict(segmenter, &image, mask, NULL, 4) == PIDNET_OK);
  FAILS(!pidnet_class_name(segmenter, pidnet_class_count(segmenter)), "no class 11");
  FAILS(!pidnet_class_count(NULL) && !pidnet_class_colour(NULL, 0), "null");
  assert(!strcmp(pidnet_class_name(segmenter, 0), "sky") && pidnet_class_colour(segmenter, 0)[2] == 128);
  assert(!strcmp(pidnet_backend(segmenter), "native") && !strcmp(pidnet_precision(segmenter), "fp32"));
  pidnet_close(segmenter), pidnet_close(NULL);
  return 0;
}
