# Table 3 of the COD paper. You supply the folders; train and test have one for each class.
num_classes: 30
pre_size: 256
image_size: 224
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
augment: flip  # docs/results.md compares it with crops

train: images_largescale/imagenet30/train
test: images_largescale/imagenet30/test
far:
  dtd: images_classic/texture
  cub200: images_largescale/cub200
  caltech256: images_largescale/caltech256
  dogs: images_largescale/dogs
  places365: images_largescale/places365
  food101: images_largescale/food101
  pets: images_largescale/pets
  flowers: images_largescale/flowers
