"""Writes data/samples/text/notices.txt: sentences from patterns, where a word depends on more than the last one."""

import random
from pathlib import Path

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
PLACES = ["the island", "the north pier", "the old harbour", "the lighthouse", "the market", "the far shore"]
PEOPLE = {"Ada": "she", "Ben": "he", "Cora": "she", "Dev": "he", "Elin": "she", "Finn": "he"}
GOODS = ["apples", "ropes", "letters", "lamps", "tickets", "loaves"]
PATTERNS = [
    "The ferry to {place} leaves at {small} on {day}, and it is back on {next_day}.",
    "There is no boat to {place} on {day}, so the {goods} will wait until {next_day}.",
    "{name} took {small} {goods} to {place}, and {they} came back with {other}.",
    "If {name} has {small} {goods} and buys {other} more, then {they} has {total}.",
    "First we count the {goods} at {place}, and then we add {small} to the total.",
    "Wait, {name} said {small} {goods}, but {they} meant {other}.",
    "Let me check the list for {day}: it has {small} {goods} for {name}.",
    "So the answer is that {name} needs {total} {goods} by {day}.",
    "On {day} the road to {place} is closed, and it opens again on {next_day}.",
    "{name} asked for the {goods} on {day}, because {they} is away on {next_day}.",
]


def notices(count=700):
    generator, found = random.Random(0), {}
    while len(found) < count:
        day, name, (small, other) = (
            generator.randrange(7),
            generator.choice([*PEOPLE]),
            generator.sample(range(2, 10), 2),
        )
        words = {"day": DAYS[day], "next_day": DAYS[day - 6], "name": name, "they": PEOPLE[name]}
        words |= {"place": generator.choice(PLACES), "goods": generator.choice(GOODS)}
        found[generator.choice(PATTERNS).format(**words, small=small, other=other, total=small + other)] = None
    return list(found)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "data/samples/text/notices.txt").write_text("\n".join([*notices(), ""]))
