# Works offline: scikit-learn's digits, and scikit-image's textures and faces.
num_classes: 6
image_size: 16
source_size: 8  # that of the digits, or sharpness alone would give the others away
mean: 0.3
std: 0.3
augment: nudge

train: {demo: train}
val: {demo: val}
test: {demo: test}
ood_val: {demo: digit_6}
near:
  digits_7_to_9: {demo: digits_7_to_9}
far:
  textures: {demo: textures}
  faces: {demo: faces}
