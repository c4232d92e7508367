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
  - Start:
      - tutorial.md
      - models.md
      - neuraloperator.md
      - keops.md
  - Domains:
      - domains.md
      - meshes.md
      - sphere.md
      - derivatives.md
  - Ops and layers:
      - spectral.md
      - integrals.md
      - graphs.md
      - formulas.md
      - singular.md
      - summation.md
      - partition.md
      - slices.md
      - latent.md
  - Equations and inverses:
      - equations.md
      - processes.md
      - inversion.md
  - Running:
      - checkpoints.md
      - gpu.md
      - scaling.md
      - deployment.md
  - Reference:
      - api.md
      - benchmarks.md
      - limits.md
      - papers.md
      - changelog.md
  - Contributing:
      - architecture.md
      - extending.md
      - testing.md
