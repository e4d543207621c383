"""Builds the package from settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
settings = parser["DEFAULT"]
package = settings["lib_path"]

# Folders that live outside the package in a checkout and inside it once installed.
mapped = {
    f"{package}.pipelines": "nbs/pipelines",
    f"{package}.samples": "data/samples",
    f"{package}.explore": "nbs/explore",
}

setup(
    python_requires=f">={settings['min_python']}",
    keywords=settings["keywords"].split(),
    install_requires=settings["requirements"].split(),
    extras_require={
        extra: settings[f"{extra}_requirements"].split() for extra in ("dev", "bench", "cluster", "endpoint")
    },
    entry_points={"console_scripts": settings["console_scripts"].split()},
    packages=[*find_packages(include=[package, f"{package}.*"]), *mapped],
    package_dir={package: package, **mapped},
    package_data={package: ["py.typed", "*.pyi"], **{name: ["**/*"] for name in mapped}},
    exclude_package_data={name: ["*.pyc", "*/.ipynb_checkpoints/*", "reports/*"] for name in mapped},
)
