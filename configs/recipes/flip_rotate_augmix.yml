# The replica paper's PathMNIST recipe.
steps:
  - flip
  - rotate: {degrees: 30}
  - augmix: {severity: 5}
