"""The work of `recipes serve`. A request passes through these files in order:

    guard.py           checks its key, its origin and its size, and whether the queue has room
    app.py             has the routes
    reading.py         turns its body into work for a model, within the limits. chat_request.py has the body's fields.
    exchange.py        hands that work over, and waits for the results while it watches for the client hanging up
    workers.py         answers the work of many requests together
    chat_replies.py    writes the answers as OpenAI's API does

server.py opens the models and listens. settings.py has the flags, and errors.py the error bodies.
"""
