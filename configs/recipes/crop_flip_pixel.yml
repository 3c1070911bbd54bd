# The replica paper's CIFAR-10 recipe. Use it on networks that were trained with it.
steps:
  - crop: {padding: 4}
  - flip
  - pixels: {count: 5}
