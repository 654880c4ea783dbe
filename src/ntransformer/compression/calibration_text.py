"""What calibration reads: a little each of prose, chat, code, sums and other languages."""

TEXT = """\
The ferry left before dawn, and Marta watched the harbour lights sink behind the breakwater. \
"You packed the wrong coat," her brother said. She laughed, because he was right.

User: Why does bread go stale faster in the fridge?
Assistant: Cold speeds up the recrystallisation of starch, so the crumb turns firm even though \
little water is lost. Freezing stops the process. Here is what to do:
1. Slice the loaf first.
2. Keep it in a **sealed bag**.

```python
def merge(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:
    result = []
    for start, end in sorted(intervals):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(result[-1][1], end))
        else:
            result.append((start, end))
    return result
```

A tank holds 480 litres and drains at 12 litres a minute. After 25 minutes, 12 * 25 = 300 litres \
are gone, so 480 - 300 = 180 remain. Therefore the answer is 180.

The Danube rises in the Black Forest and flows through ten countries to the Black Sea. In the \
nineteenth century, steam navigation turned it into a major trade route for grain and timber.

Enzymes lower the activation energy of a reaction without being consumed; their activity depends \
on temperature and pH. Shares fell on Tuesday after the central bank said rates would stay high.

SELECT name, COUNT(*) FROM orders WHERE total > 100 GROUP BY name;
{"id": 7, "tags": ["red", "small"], "active": true}

Demain, nous irons au marché s'il ne pleut pas. Der Zug kommt heute leider später an. \
¿Dónde está la biblioteca? 今天天气很好。

Dear Mr Okafor, thank you for your letter. I am sorry for the delay, and will send the signed \
contract by Friday.
"""
