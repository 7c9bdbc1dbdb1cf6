"""Everyday English for the benchmarks to speak and to score. All of it is model-written."""

PHRASES = [
    "Yes.", "No.", "Stop.", "Hello.", "Thanks.", "Tomorrow.", "Continue.", "Goodbye.", "Seven.", "Louder.",
    "Good morning.", "Never mind.", "Why not?", "Go back.", "Thank you.", "Who is it?", "Not yet.",
    "What time is it?", "Tell me a joke.", "Say that again.", "Turn it off.", "How are you?",
    "I don't know.", "Call my sister.", "Is it raining?", "What is this?", "Play some music.",
    "That sounds good.", "Open the door.", "See you later.", "Wait a moment.", "Where are my keys?",
]  # fmt: skip

# Each takes two to three seconds to say.
QUESTIONS = [
    "Can you tell me the capital city of France?",
    "Why does the sky look blue during the day?",
    "How long should I boil an egg for breakfast?",
    "What is the largest planet in the solar system?",
    "Who wrote the play about Romeo and Juliet?",
    "What is a good way to learn a new language?",
    "Why do cats sleep for so much of the day?",
    "Which ocean is the deepest one in the world?",
    "What should I bring on a walk in the mountains?",
    "How do bees find their way back to the hive?",
    "What is the difference between fog and mist?",
    "How often should I water a tomato plant?",
]

SENTENCES = [
    "Remind me to take the bread out of the oven in twenty minutes.",
    "The train to the airport leaves from the other platform, just behind the ticket office.",
    "I left my umbrella at the library, and now it has started to pour.",
    "Could you add milk, onions and a bag of rice to my shopping list?",
    "My brother is moving to Canada in the spring, so we are planning a party for him.",
    "Please read the last message again, but a little more slowly this time.",
    "The meeting has been moved to Thursday afternoon because the manager is ill.",
    "If the printer still refuses to work, unplug it and count to ten.",
    "We walked along the river until it got dark, then took the bus home.",
    "No, no, no, that is not what I meant at all.",
    "The doctor said I should drink more water and spend less time sitting down.",
    "Is there a pharmacy near here that stays open after midnight?",
    "She bought three tickets for the concert, but only two of us could go.",
    "Describe what you see in this picture, and tell me where it might have been taken.",
    "The battery lasts about nine hours unless the screen is very bright.",
    "I would like a table for four people, by the window if possible.",
    "Our neighbor's dog barks whenever a bicycle goes past the gate.",
    "Translate this sentence into German and explain the order of the words.",
]

PARAGRAPHS = [
    "To make the soup, chop two onions and fry them gently in butter. Add the carrots, cover them with "
    "water, and let everything simmer until it is soft. Taste it before you add any salt.",
    "Hello, this is the garage calling about your car. We have replaced the front brakes, but one of the "
    "tires is badly worn. Please call us back before closing time and tell us what you would like to do.",
    "Go straight ahead until you reach the old church, then turn left and cross the bridge. The museum is "
    "the tall brick building on your right. If you see the hospital, you have gone too far.",
    "Tomorrow will begin cold and cloudy, with a few showers along the coast. The wind should drop by the "
    "afternoon, and most places will see some sunshine. Expect frost overnight in the valleys, and take "
    "care on the roads early the next morning.",
    "I have been trying to learn the piano for about a year. My left hand is still much slower than my "
    "right, and I lose my place whenever I look down at the keys. Do you know any exercises that might "
    "help, or should I simply be more patient?",
    "The moon has no light of its own. What we see is sunlight bouncing off its surface, and the shape "
    "seems to change because we look at the bright half from a different angle every night. A whole cycle "
    "takes a little less than a month. That is why so many ancient calendars were built around it.",
    "Before we finish, let me go over what we agreed. Anna will write to the supplier and ask for a better "
    "price. Peter will check whether the warehouse has enough room for the new order. I will update the "
    "budget and send it to everyone by Friday. If anything changes in the meantime, please let me know as "
    "soon as you can.",
    "My laptop has become very slow since the last update. It takes several minutes to start, and the fan "
    "runs all the time, even when nothing is open. I have already deleted some old files, but it made no "
    "difference.",
]

STORIES = [
    "When I was a child, we spent every summer at my grandmother's house by the sea. The journey took most "
    "of a day, and my father always insisted on leaving before sunrise. The house smelled of wood smoke and "
    "soap. In the mornings we climbed down to the rocks with buckets and looked for crabs, and in the "
    "afternoons we were sent to the village to buy bread. There was no television, so after dinner we "
    "played cards until somebody was caught cheating. Years later I went back with my own children. The "
    "bakery had become a bank, and the path to the beach was much shorter than I remembered, but the water "
    "was exactly as cold as it had always been.",
    "A bicycle needs very little care, but it needs that care regularly. Once a week, squeeze the tires and "
    "pump them up if they feel soft. Pull each brake and make sure the lever stops well before it touches "
    "the handle. Wipe the chain with an old cloth, add a few drops of oil, and turn the pedals backward so "
    "that it spreads evenly. Too much oil is worse than too little, because it collects dirt. Listen while "
    "you ride. A new noise almost always means that something has come loose, and a loose part is cheap to "
    "fix today and expensive to fix next month. Finally, keep the bicycle somewhere dry, and always lock "
    "the frame rather than the wheel.",
    "Rivers begin in high places, where rain and melting snow gather into narrow streams. At first the "
    "water moves quickly and cuts a deep valley into the rock. As the land becomes flatter, the river slows "
    "down, widens, and starts to wander from side to side. It drops the sand and mud that it has carried "
    "from the hills, which is why the fields beside it are so good for farming. People have always settled "
    "in such places, although they know that a flood may come at any time. Near the coast the current "
    "meets the tide, and fresh water mixes with salt. These muddy shores may look empty, but they feed "
    "enormous numbers of birds and young fish. Then the sun lifts the water from the ocean, the wind "
    "carries it inland, and the whole journey starts again.",
    "Good evening, and welcome aboard the night train to the north. We are sorry for the late departure, "
    "which was caused by a fallen tree on the line. The driver hopes to make up some of the time during "
    "the night. Hot drinks and sandwiches are on sale in the middle of the train, and breakfast will be "
    "served an hour before we arrive. Please keep your bags out of the corridor, and remember that other "
    "passengers may be trying to sleep. If you need an extra blanket, or if you would like to be woken "
    "before your station, speak to a member of the crew. We will come through shortly to check your "
    "tickets. Thank you for your patience, and have a pleasant journey.",
    "The town library nearly closed last winter. The roof was leaking, the heating had failed, and the "
    "council said that there was no money for repairs. A retired teacher put a notice in the window asking "
    "for help, and she expected perhaps a dozen replies. More than two hundred people came to the first "
    "meeting. A builder offered to work on weekends, the school held a concert, and a farmer lent his barn "
    "so that the books could be kept dry. The work took five months. Not everything went smoothly, and "
    "there was a long argument about the color of the front door. But the building opened again in June, "
    "and it is now busier than it has ever been. Students come to do their homework, parents bring small "
    "children to hear stories, and older people drop in to read the newspaper and talk. The teacher says "
    "that she has learned one thing from all this. Most people are glad to help, but somebody has to ask "
    "them first. She is now making plans for the swimming pool.",
    "I started my first job on a wet Monday in October, and nobody was expecting me. The woman who had hired "
    "me was on vacation, my desk was covered in boxes, and the computer wanted a password that no one knew. "
    "So I spent the morning following a man called George around the building while he watered the plants. "
    "He told me who to ask when the elevator stuck, which meetings could safely be missed, and where the "
    "coffee was hidden. At lunch he introduced me to everyone by the wrong name. I was too shy to correct "
    "him, and some of them still use it. It was only at the end of the week that I found out he owned the "
    "company. When he retired, he left me the plants, together with four pages of instructions. I have "
    "changed jobs twice since then, and most of them are still alive.",
]
