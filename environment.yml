# conda env create -f environment.yml && conda activate csslib
name: csslib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14  # onnxruntime has no build for 3.15
  - pip
  - pip:  # PyPI has the libraries' latest releases first
      - --editable .[notebooks,export]
