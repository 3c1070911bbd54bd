# For the demo's very small digits.
steps:
  - crop: {padding: 1}
