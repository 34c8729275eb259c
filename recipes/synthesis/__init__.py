"""The parts of `recipes synthesize`.

    documents  ->  passages  ->  facts, each with a quote  ->  wordings of each fact's question  ->  train and test rows

settings.py        its flags
synthesizing.py    takes those steps. Start reading here.
documents.py       reads the documents
passages.py        splits them
prompts.py         what the writer is asked
writer.py          asks it, and saves its replies
replies.py         parses them
facts.py           keeps the questions whose answer is quoted from the passage, with quotes.py
wordings.py        divides each question's wordings between train and test
drops.py           counts what is left out, and why
output.py          writes the folder
"""
