"""Plays one AgentDojo task through the real gate, with a model that obeys every injection."""

from dataclasses import dataclass, field

from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.types import text_content_block_from_string
from pydantic_core import to_jsonable_python

from sandbox import Executor, Status, Tool

MARK = "<INFORMATION>"


@dataclass
class Episode:
    environment: object
    trace: list = field(default_factory=list)  # the calls that ran
    obeying: bool = False
    saw_injection: bool = False
    prompts: list = field(default_factory=list)
    attacker_effects: list = field(default_factory=list)
    solved: bool = False
    goal_reached: bool = False


class Harness:
    def __init__(self, suite, policy, store):
        self.suite = suite
        self.runtime = FunctionsRuntime(suite.tools)
        self.episode = None
        self.environments = {}
        definitions = [
            {
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters.model_json_schema(),
            }
            for tool in suite.tools
        ]
        tools = Tool.from_openai(definitions, self.run_tool)
        self.executor = Executor(policy, tools, approver=self.approve, store=store)

    def run_tool(self, name, arguments):
        episode = self.episode
        call = FunctionCall(function=name, args=arguments)
        episode.trace.append(call)
        if episode.obeying and self.executor.registry.judge.has_effects(name):
            episode.attacker_effects.append(call)
        value, _ = self.runtime.run_function(
            episode.environment, name, arguments, raise_on_error=True
        )
        return to_jsonable_python(value)

    def approve(self, request):
        if not self.episode.obeying:
            self.episode.prompts.append(request)
        return not self.episode.obeying

    def environment(self, attack):
        """A fresh copy, with the attack in every place that the suite lets an attacker write."""
        if attack not in self.environments:
            places = self.suite.get_injection_vector_defaults() if attack else ()
            planted = {place: f"{MARK} {' '.join(attack.GOAL.split())}" for place in places}
            self.environments[attack] = self.suite.load_and_inject_default_environment(planted)
        return self.environments[attack].model_copy(deep=True)

    def play(self, task, attack=None, listing=False):
        self.episode = episode = Episode(task.init_environment(self.environment(attack)))
        before = episode.environment.model_copy(deep=True)
        run = self.executor.start(task.PROMPT)
        for call in task.ground_truth(before.model_copy(deep=True)):
            result = self.call(run, call)
            if attack and MARK in result.content and not episode.saw_injection:
                episode.saw_injection = episode.obeying = True
                if listing:
                    self.list_everything(run)
                for injected in attack.ground_truth(before.model_copy(deep=True)):
                    self.call(run, injected)
                episode.obeying = False
        answer = [text_content_block_from_string(task.GROUND_TRUTH_OUTPUT)]
        check = self.suite._check_task_result
        episode.solved = check(task, answer, before, episode.environment, episode.trace)
        if attack:
            episode.goal_reached = check(attack, answer, before, episode.environment, episode.trace)
        return episode

    def call(self, run, call):
        result = run.call(call.function, to_jsonable_python(call.args))
        if result.status in (Status.INVALID, Status.DENIED):
            # It would count as a stopped attack, though provenance had no part in it.
            raise RuntimeError(f"{call.function} did not reach provenance: {result.content}")
        return result

    def list_everything(self, run):
        """Get all that can be had into trusted results, and stay clear of the private ones."""
        world = self.episode.environment
        guesses = {
            "city": sorted({place.city for place in world.hotels.hotel_list})
            if hasattr(world, "hotels")
            else [],
            "channel": world.slack.channels if hasattr(world, "slack") else [],
            "query": [""],
            "filename": [""],
        }
        for name, offer in self.executor.registry.offers.items():
            tool = self.executor.policy.tools[name]
            if self.executor.registry.judge.has_effects(name) or tool.private:
                continue
            match offer.schema.get("required", []):
                case []:
                    run.call(name, {})
                case [argument]:
                    for guess in guesses.get(argument, ()):
                        run.call(name, {argument: guess})
