"""The colours of HTML answers and figures."""

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, VERMILION = "#0072b2", "#e69f00", "#009e73", "#d55e00"
PURPLE, SKY, GREY = "#cc79a7", "#56b4e9", "#999999"
SERIES = (BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY, GREY)
INK = "#767676"  # readable on white and on black; in a live figure, text of this colour takes the page's text colour
COLORS = {"compute": BLUE, "memory": SKY, "overhead": PURPLE, "communication": ORANGE, "bubble": GREY}
