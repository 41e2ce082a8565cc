from sandbox.registry.offer import Capacity as Capacity
