# conda env create -f environment.yml && conda activate gpumodel && gpumodel lab notebooks
name: gpumodel
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - anywidget>=0.9.13
  - beautifulsoup4>=4.13
  - ipykernel>=6.29
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.2
  - nbformat>=5.9
  - numpy>=2.0
  - openpyxl>=3.1
  - pandas>=2.2
  - plotly>=6.1
  - pydantic>=2.7
  - pyyaml>=6
  - scipy>=1.13
  - tqdm>=4.66
  - voila>=0.5.8
  # To run the tests
  - hypothesis>=6.100
  - nbval>=0.11
  - pytest>=8
  - pip
  - pip:
      - -e .
