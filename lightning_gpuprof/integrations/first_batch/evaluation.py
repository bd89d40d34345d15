"""What stands for the results of an evaluation that comes before training, which a plan skips."""


class NoResults(dict[str, float]):
    def __missing__(self, _key: str) -> float:
        return float("nan")
