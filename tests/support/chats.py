"""Chat templates of the kinds that models ship, and input lines that try each of their features."""

_START = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATES = {
    # With a default system message, tools, and a switch for thinking.
    "qwen": "{% if messages[0].role != 'system' %}<|start|>system\nBe of use.<|end|>\n{% endif %}"
    "{% if tools %}{% for tool in tools %}{{ tool.function | tojson }}\n{% endfor %}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% if 'tool_calls' in m %}{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% endif %}<|end|>\n{% endfor %}" + _START + "{% if enable_thinking is false %}<think></think>{% endif %}",
    # It writes the start token itself, trims each message, and has variables of its own.
    "llama": "{{ bos_token }}{% if documents %}{% set answer = documents[0].text %}{% else %}{% set answer = '' %}"
    "{% endif %}{{ answer }}{% for m in messages %}<|start|>{{ m.role }}\n\n{{ m.content | trim }}<|end|>{% endfor %}"
    + _START,
    # It goes through a content's parts, and has another name for the assistant.
    "gemma": "{{ bos_token }}{% for m in messages %}<|start|>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{% if m['content'] is string %}{{ m['content'] | trim }}{% else %}{% for part in m['content'] %}"
    "{{ part.text | trim }}{% endfor %}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>model\n{% endif %}",
    # It has no generation prompt, and marks the answers for training.
    "mistral": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{% generation %} {{ m.content }}"
    "{% endgeneration %}{{ eos_token }}{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
}

HI = {"role": "user", "content": "Hi "}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
FOR_ALL = [
    {"messages": [HI], "answer": 4},
    {"messages": [{"role": "system", "content": "Be brief."}, HI, {"role": "assistant", "content": "Yes?"}, HI]},
    {"messages": [HI, {"role": "assistant", "content": "The answer is"}]},
    {"messages": [HI, {"role": "assistant", "content": "Yes?"}], "continue_final_message": False},
]
LINES = {name: list(FOR_ALL) for name in TEMPLATES}
LINES["qwen"] += [
    {"messages": [HI], "tools": [TOOL]},
    {"messages": [HI], "chat_template_kwargs": {"enable_thinking": False}},
]
LINES["llama"] += [{"messages": [HI], "documents": [{"title": "a", "text": "Rain is wet."}]}]
LINES["gemma"] += [{"messages": [{"role": "user", "content": [{"type": "text", "text": it} for it in "ab"]}]}]
