"""What a step holds and sends, by arithmetic. The planner, the early refusal and the offload all rest on it."""
