project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    grid: { body-width: 1050px } # room for 120 columns of code

website:
  title: LM Workbench
  search: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - index.ipynb
      - guide/tutorial.ipynb
      - section: How to
        contents:
          - guide/generating.ipynb
          - guide/labelling.ipynb
          - guide/records.ipynb
          - guide/capture.ipynb
          - guide/importing.ipynb
          - guide/labels.ipynb
          - guide/specialists.ipynb
          - guide/steering.ipynb
          - guide/study.ipynb
          - guide/tokenize.ipynb
          - guide/crops.ipynb
          - guide/training.ipynb
          - guide/yamlbert.ipynb
          - guide/folds.ipynb
          - guide/scoring.ipynb
          - guide/models.ipynb
          - guide/sweeps.ipynb
          - guide/resuming.ipynb
          - guide/scale.ipynb
          - guide/own_pipeline.ipynb
      - section: Studies
        contents:
          - guide/steering_study.ipynb
          - guide/thought_anchors.ipynb
          - guide/crop_study.ipynb
          - guide/yamlbert_study.ipynb
      - section: Reference
        contents:
          - guide/methods.ipynb
          - guide/command.ipynb
          - guide/parameters.ipynb
          - guide/library.ipynb
          - guide/glossary.ipynb
          - guide/families.ipynb
          - guide/formats.ipynb
          - guide/limits.ipynb
          - guide/walkthrough.ipynb
          - guide/contributing.ipynb
      - { section: Benchmarks, contents: benchmarks/* }
      - section: API and source
        contents:
          - { section: Pipelines, contents: pipelines/*.ipynb }
          - { section: Explorers, contents: explore/*.ipynb }
          - { section: Chains, contents: chains/*.ipynb }
          - { section: Generation, contents: generation/*.ipynb }
          - { section: Labelling, contents: labelling/*.ipynb }
          - section: Routing
            contents:
              - auto: routing/*.ipynb
              - { section: Capture engine, contents: routing/engine/*.ipynb }
              - { section: Served replies, contents: routing/served/*.ipynb }
              - { section: Statistics, contents: routing/stats/*.ipynb }
              - { section: Causal tests, contents: routing/causal/*.ipynb }
              - { section: Reports, contents: routing/report/*.ipynb }
          - { section: Steering, contents: steering/*.ipynb }
          - { section: Discovery, contents: discovery/*.ipynb }
          - { section: Study, contents: study/*.ipynb }
          - { section: Training, contents: training/*.ipynb }
          - { section: Corpus, contents: corpus/*.ipynb }
          - { section: Folds, contents: folds/*.ipynb }
          - { section: Scoring, contents: scoring/*.ipynb }
          - section: Models
            contents:
              - auto: models/*.ipynb
              - { section: Weights, contents: models/weights/*.ipynb }
              - { section: Decoding, contents: models/decoding/*.ipynb }
              - { section: RWKV-7, contents: models/rwkv/*.ipynb }
              - { section: CPU kernels, contents: models/cpu/*.ipynb }
          - { section: YAML-BERT, contents: yamlbert/*.ipynb }
          - { section: Widgets, contents: widgets/*.ipynb }
          - section: Core
            contents:
              - auto: core/*.ipynb
              - { section: Readers, contents: core/readers/*.ipynb }
              - { section: Tokenization, contents: core/tokenization/*.ipynb }
              - { section: System, contents: core/system/*.ipynb }
          - { section: Runner, contents: runner/*.ipynb }

metadata-files: [nbdev.yml]
