"""What to run and what to buy: the planner, cost, power and the comparison of rigs."""
