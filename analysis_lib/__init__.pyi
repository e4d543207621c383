# The front door. Editors read this file for types, and `__init__.py` reads it to know what to import.
import typing

if typing.TYPE_CHECKING:  # which has a checker read the modules before this file
    from .core.errors import InputError as InputError
    from .core.files import sample_path as sample_path
    from .core.paper_tables import save_table as save_table
    from .core.plots import save_figure as save_figure
    from .corpus.audit import audit_crops as audit_crops
    from .corpus.tokenizing import tokenize_text as tokenize_text
    from .discovery.pipeline import discover as discover
    from .folds.build import build_folds as build_folds
    from .generation.pipeline import generate as generate
    from .labelling.pipeline import label as label
    from .models.loading import load_model_and_tokenizer as load_model_and_tokenizer
    from .routing.analysis import analyse_routing as analyse_routing
    from .routing.attributing import attribute as attribute
    from .routing.attribution import attribute_experts as attribute_experts
    from .routing.capture import capture as capture
    from .routing.experiment import steer_specialists as steer_specialists
    from .routing.hooks import RoutingCapture as RoutingCapture
    from .routing.importing import import_routing as import_routing
    from .routing.joining import label_routing as label_routing
    from .routing.load import expert_load as expert_load
    from .routing.maps import plot_map as plot_map
    from .routing.results import read_analysis as read_analysis
    from .routing.specialists import find_specialists as find_specialists
    from .routing.steering import steer as steer
    from .routing.store import RoutingStore as RoutingStore
    from .scoring.inspection import inspect_model as inspect_model
    from .scoring.score import score_folds as score_folds
    from .steering.views import plot_dose_response as plot_dose_response
    from .study.pipeline import run_study as run_study
    from .training.gpt import train_gpt as train_gpt
    from .yamlbert.suggesting import suggest as suggest
    from .yamlbert.training import train_yaml as train_yaml

__version__: str
