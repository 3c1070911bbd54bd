# OpenOOD's imagenet200 benchmark, as its Evaluator defines it.
num_classes: 200
pre_size: 256
image_size: 224
exif: false
pixel_rules: openood
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
augment: flip  # docs/results.md compares it with crops

train: {list: benchmark_imglist/imagenet200/train_imagenet200.txt, images: images_largescale}
val: {list: benchmark_imglist/imagenet200/val_imagenet200.txt, images: images_largescale}
test: {list: benchmark_imglist/imagenet200/test_imagenet200.txt, images: images_largescale}
ood_val: {list: benchmark_imglist/imagenet200/val_openimage_o.txt, images: images_largescale}
near:
  ssb_hard: {list: benchmark_imglist/imagenet200/test_ssb_hard.txt, images: images_largescale}
  ninco: {list: benchmark_imglist/imagenet200/test_ninco.txt, images: images_largescale}
far:
  inaturalist: {list: benchmark_imglist/imagenet200/test_inaturalist.txt, images: images_largescale}
  textures: {list: benchmark_imglist/imagenet200/test_textures.txt, images: images_classic}
  openimage_o: {list: benchmark_imglist/imagenet200/test_openimage_o.txt, images: images_largescale}
csid:
  imagenet_v2: {list: benchmark_imglist/imagenet200/test_imagenet200_v2.txt, images: images_largescale}
  imagenet_c: {list: benchmark_imglist/imagenet200/test_imagenet200_c.txt, images: images_largescale, framed: true}
  imagenet_r: {list: benchmark_imglist/imagenet200/test_imagenet200_r.txt, images: images_largescale}
