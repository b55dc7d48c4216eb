"""The arithmetic of the engine on each device. In 16 bits it does not depend on the batch."""
