# docs/data.md gives the reasons for this split.
num_classes: 9
medmnist_size: 28
mean: 0.5
std: 0.5
augment: tissue

train: {medmnist: pathmnist}
val: {medmnist: pathmnist}
test: {medmnist: pathmnist}
ood_val: {medmnist: dermamnist}
near:
  bloodmnist: {medmnist: bloodmnist}
  tissuemnist: {medmnist: tissuemnist}
far:
  retinamnist: {medmnist: retinamnist}
  breastmnist: {medmnist: breastmnist}
  dtd: images_classic/texture
  inaturalist: images_largescale/inaturalist
  sun: images_largescale/sun
  places: images_largescale/places
csid:
  stain: {medmnist: pathmnist, shift: stain}
  blur: {medmnist: pathmnist, shift: blur}
  jpeg: {medmnist: pathmnist, shift: jpeg}
