"""Layer rows inside compiled graphs: from the map that a graph got when it was compiled, to marks in a step."""
