project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    grid: { body-width: 1050px } # room for 120 columns of code

website:
  title: LM Workbench
  search: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Manual
        contents:
          - guide/capture.ipynb
          - guide/labels.ipynb
          - guide/specialists.ipynb
          - guide/steering.ipynb
          - guide/thought_anchors.ipynb
          - guide/tokenize.ipynb
          - guide/crops.ipynb
          - guide/training.ipynb
          - guide/crop_study.ipynb
          - guide/yamlbert.ipynb
          - guide/yamlbert_study.ipynb
          - guide/folds.ipynb
          - guide/scoring.ipynb
          - guide/models.ipynb
          - guide/scale.ipynb
          - guide/command.ipynb
          - guide/library.ipynb
          - guide/families.ipynb
          - guide/formats.ipynb
          - guide/limits.ipynb
          - guide/contributing.ipynb
      - { section: Benchmarks, contents: benchmarks/* }
      - { section: Pipelines, contents: pipelines/* }
      - { section: Explorers, contents: explore/*.ipynb }
      - { section: Widgets, contents: widgets/* }
      - { section: Routing, contents: routing/* }
      - { section: YAML-BERT, contents: yamlbert/* }
      - { section: Training, contents: training/* }
      - { section: Scoring, contents: scoring/* }
      - { section: Folds, contents: folds/* }
      - { section: Corpus, contents: corpus/* }
      - { section: Models, contents: models/* }
      - { section: Core, contents: core/* }
      - { section: Runner, contents: runner/* }

metadata-files: [nbdev.yml]
