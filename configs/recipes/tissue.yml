# Tissue has no upright, and its stain varies between laboratories.
steps:
  - dihedral
  - stain: {strength: 0.05}
