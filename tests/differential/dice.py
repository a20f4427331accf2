"""The few kinds of random choice that the generators make."""

from random import Random


class Dice(Random):
    def chance(self, probability):
        return self.random() < probability

    def pick(self, *options):
        return self.choice(options)

    def some(self, options, least=1, most=2):
        options = list(options)
        return self.sample(options, self.randint(least, min(most, len(options))))

    def several(self, make, most=2):
        """Mostly one: every further requirement makes it likelier that nothing matches."""
        return [make() for _ in range(1 if self.chance(0.6) else self.randint(2, most))]

    def fields(self, probability, **candidates):
        return {name: value for name, value in candidates.items() if self.chance(probability)}
