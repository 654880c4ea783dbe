"""Chat turns for benchmarks that need real text. The kinds alternate, so any prefix is a mix."""

PROMPTS = (
    ("chat", "Explain how vaccines train the immune system."),
    ("code", "Write a Python function that checks whether a string is a palindrome."),
    ("reasoning", "A train covers 180 km in 3 hours. How far does it go in 5? Think step by step."),
    ("chat", "Give me some tips for a first job interview."),
    ("code", "Implement binary search in C."),
    ("reasoning", "Solve 3x + 7 = 22 and show each step."),
    ("chat", "Write a short email asking my manager for a day off on Friday."),
    ("code", "Write a JavaScript function that counts how often each word occurs in a text."),
    ("reasoning", "Ann is older than Bo, and Bo is older than Cy. Who is the youngest, and why?"),
    ("chat", "What caused the fall of the Roman Empire?"),
    ("code", "Write an SQL query for the five customers who spent the most, and explain it."),
    ("reasoning", "A shirt costs $40 and is 25% off. What do three cost? Explain your reasoning."),
)
