site_name: fredholm
site_dir: build/site
strict: true
theme:
  name: readthedocs
  navigation_depth: 3
hooks: [.ci/site_hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Overview: index.md
  - Train a surrogate: [tutorial.md, models.md, spectral.md, slices.md, partition.md]
  - Speed up a model: [neuraloperator.md]
  - Sum a kernel: [integrals.md, formulas.md, summation.md, graphs.md, singular.md, keops.md]
  - Fill gaps, solve and invert: [processes.md, equations.md, inversion.md]
  - Bring your data: [domains.md, meshes.md, sphere.md, derivatives.md]
  - Run it: [deployment.md, gpu.md, scaling.md]
  - Reference: [api.md, benchmarks.md, limits.md, papers.md, changelog.md]
  - Contribute: [architecture.md, extending.md, testing.md]
